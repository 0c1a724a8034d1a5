"""Where the weights go: straight to the device, or with accelerate partly to the CPU or disk."""

from typing import Any

import torch

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading import host
from tokenwire_backends.options import LoadOptions


def placement_arguments(options: LoadOptions, device: torch.device) -> dict[str, Any]:
    """Return `from_pretrained`'s arguments for the device, `--max-memory` and offloading."""
    if not options.max_memory:
        if options.offload_folder:
            raise LoadError("--offload-folder needs --max-memory, which says when to spill to it")
        return {} if device.type == "cpu" else {"device_map": {"": device}}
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
    return {"device_map": "auto", "max_memory": budgets, "offload_folder": options.offload_folder}
