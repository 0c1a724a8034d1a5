"""What every kind of model starts with: its arguments, its place, its threads and its weights."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import ModelInfo
from tokenwire_backends.llama_cpp import bindings, huge_pages
from tokenwire_backends.llama_cpp.arguments import parse_arguments
from tokenwire_backends.llama_cpp.devices import gpus
from tokenwire_backends.llama_cpp.library import api
from tokenwire_backends.loading import host
from tokenwire_backends.loading.gguf.file import GgufFile
from tokenwire_backends.loading.sources import gguf_file
from tokenwire_backends.options import LoadOptions

log = logging.getLogger(__name__)

_ALL_LAYERS = -1
_GPU_ARGUMENTS = {"tensor_split", "n_cpu_moe"}


class LlamaSetup:
    def __init__(self, options: LoadOptions) -> None:
        """Check the options, and only then find or download the file."""
        if options.slots > bindings.MAX_SEQUENCES:
            most = bindings.MAX_SEQUENCES
            raise LoadError(f"llama.cpp runs at most {most}; lower --max-concurrent")
        self.arguments = parse_arguments(options.engine_args)
        self.gpu_layers = _gpu_layers(options)
        if not self.gpu_layers and (placing := options.engine_args.keys() & _GPU_ARGUMENTS):
            name = min(placing)
            raise LoadError(f"--engine-arg {name} needs a GPU, and none is in use; leave it out")
        self.threads = options.threads or host.usable_threads()
        self.source = gguf_file(options.model, options.revision)
        self.file = GgufFile(self.source.path)
        self.mmproj = _mmproj_file(options.mmproj) if options.mmproj else None
        self._model = partial(
            bindings.Model, self.source.path, n_gpu_layers=self.gpu_layers, **self.arguments.model
        )

    def load(self, **parameters: Any) -> bindings.Model:
        by_default = not self.gpu_layers and "load_mode" not in self.arguments.model
        huge = by_default and _suits_huge_pages(self.file)
        return self._model(huge_pages=huge, **parameters)

    def outline(self) -> bindings.Model:
        """Return a model without its weights, on which a context's memory can be measured."""
        return self._model(no_alloc=True, load_mode=api.LLAMA_LOAD_MODE_NONE)

    def is_exact(self, model: bindings.Model) -> bool:
        """Whoever serves float32 wants exact results, unless they chose the cache's type."""
        types = (self.arguments.context.get(key, api.GGML_TYPE_F32) for key in ("type_k", "type_v"))
        return model.is_float32 and all(kind == api.GGML_TYPE_F32 for kind in types)

    def context_parameters(self, model: bindings.Model, **own: Any) -> dict[str, Any]:
        parameters = {"n_threads": self.threads, "n_threads_batch": self.threads}
        parameters |= {"kv_unified": True, "swa_full": False, "no_perf": True}
        if self.is_exact(model):
            # Both of llama.cpp's defaults round to float16.
            parameters |= {"type_k": api.GGML_TYPE_F32, "type_v": api.GGML_TYPE_F32}
            parameters |= {"flash_attn_type": api.LLAMA_FLASH_ATTN_TYPE_DISABLED}
        return {**parameters, **own, **self.arguments.context}

    def has_flash_attention(self, model: bindings.Model) -> bool:
        chosen = self.context_parameters(model).get("flash_attn_type")
        return chosen != api.LLAMA_FLASH_ATTN_TYPE_DISABLED and model.architecture != "grok"

    def info(self, gpu_names: Sequence[str], *, quantization: str, **served: Any) -> ModelInfo:
        """Log how the model runs, and return its info."""
        device = ",".join(gpu_names) or "cpu"
        log.info("llama.cpp: %s on %s, %d threads", quantization, device, self.threads)
        given = self.arguments.context.items()
        rope = {name: float(value) for name, value in given if name.startswith(("rope_", "yarn_"))}
        return ModelInfo(
            config_overrides=rope,
            revision=self.source.revision,
            device=device,
            quantization=quantization,
            versions={"llama-cpp-python": bindings.VERSION},
            **served,
        )


def _mmproj_file(name: str) -> Path:
    try:
        return gguf_file(name, None).path
    except LoadError as error:
        raise LoadError(f"--mmproj: {error}") from error


def _suits_huge_pages(file: GgufFile) -> bool:
    """Return whether to load the weights into huge pages.

    A model that barely fits stays mapped, so that the kernel can page it out.
    """
    size = sum(part.stat().st_size for part in file.paths)
    return huge_pages.available() and size < host.free_memory() // 2


def _gpu_layers(options: LoadOptions) -> int:
    if options.device == "cpu":
        if options.gpu_layers:
            raise LoadError("--gpu-layers contradicts --device cpu; leave one of them out")
        return 0
    if gpus():
        if options.device not in (None, "gpu", "cuda"):
            raise LoadError("llama.cpp takes --device cpu or gpu; pick a GPU with --engine-arg")
        return _ALL_LAYERS if options.gpu_layers is None else options.gpu_layers
    if options.gpu_layers or options.device:
        flag = "--gpu-layers" if options.gpu_layers else f"--device {options.device}"
        hint = "leave it out, or rebuild llama-cpp-python with CMAKE_ARGS=-DGGML_CUDA=on"
        raise LoadError(f"{flag} asks for a GPU, but llama.cpp finds none; {hint}")
    return 0
