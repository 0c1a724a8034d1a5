"""Where the weights go: all to the device, or under `--max-memory` partly to the CPU or to disk."""

import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading import host
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.options import LoadOptions

_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


class Offloading(NamedTuple):
    """The terms on which our own kernels offload."""

    cap_bytes: int
    folder: Path

    @classmethod
    def of(cls, options: LoadOptions, device: torch.device) -> "Offloading":
        given = options.offload_folder
        folder = Path(given).expanduser() if given else host.compile_cache(options.compile_cache)
        return cls(_budgets(options, device)["cpu"], folder)

    def obstacle(self, checkpoint: Checkpoint, dtype: torch.dtype | str) -> str:
        """Return why accelerate must offload this model instead, or an empty string.

        Our way needs weights that the library maps as they are, and that are nearly all linear.
        """
        text = checkpoint.config.get_text_config()
        if checkpoint.quantization or any(getattr(text, key, None) for key in _EXPERT_KEYS):
            return "it is quantized, or has experts"
        if dtype not in ("auto", torch.float32, checkpoint.config.dtype):
            return "--dtype is neither float32 nor its own"
        if any(path.suffix != ".safetensors" for path in checkpoint.weights):
            return "its weights are not in safetensors"
        existing = next(each for each in (self.folder, *self.folder.parents) if each.exists())
        needed = sum(path.stat().st_size for path in checkpoint.weights) - self.cap_bytes
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            return f"{self.folder} cannot be written; set --offload-folder"
        if shutil.disk_usage(existing).free < needed:
            return f"{self.folder} has no room for {needed >> 20} MiB; set --offload-folder"
        return ""


def placement_arguments(options: LoadOptions, device: torch.device) -> dict[str, Any]:
    """Return `from_pretrained`'s arguments for the device, and for accelerate's offloading."""
    if not options.max_memory:
        if options.offload_folder:
            raise LoadError("--offload-folder needs --max-memory, which says when to spill to it")
        return {} if device.type == "cpu" else {"device_map": {"": device}}
    budgets = _budgets(options, device)
    return {"device_map": "auto", "max_memory": budgets, "offload_folder": options.offload_folder}


def _budgets(options: LoadOptions, device: torch.device) -> dict[str | int, int]:
    if device.type == "mps":
        raise LoadError("--max-memory does not work on mps; add --device cpu in its place")
    from accelerate.utils import convert_file_size_to_int

    main = "cpu" if device.type == "cpu" else device.index
    places = {"": main, "cpu": "cpu"} | ({} if main == "cpu" else {"gpu": main})
    budgets: dict[str | int, int] = {"cpu": host.free_memory()}
    for place, size in options.max_memory.items():
        if place not in places:
            raise LoadError(
                f"--max-memory {place}: the model runs on {device}; give SIZE or cpu=SIZE"
            )
        try:
            budgets[places[place]] = convert_file_size_to_int(int(size) if size.isdigit() else size)
        except ValueError as error:
            raise LoadError(f"--max-memory {size} is not a size such as 500MB or 8GiB") from error
    if main not in budgets:
        budgets[main] = torch.cuda.mem_get_info(device)[0]
    return budgets
