"""What every kind of model starts with: a device, threads, compiled kernels and its weights."""

import json
import logging
from typing import Any

import torch
import transformers

from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import ModelInfo
from tokenwire_backends.loading import host
from tokenwire_backends.loading.checkpoint import Checkpoint, varied
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.cores import EngineThreads
from tokenwire_backends.transformers.cpu.compiler import CompileError, Compiler
from tokenwire_backends.transformers.cpu.library import Library
from tokenwire_backends.transformers.cpu.linear import check_linear_kernels
from tokenwire_backends.transformers.device import choose_device, choose_dtype, set_up_cuda
from tokenwire_backends.transformers.gpu.compiler import keep_compiled_code_in
from tokenwire_backends.transformers.placement import Offloading
from tokenwire_backends.transformers.rope import (
    ROPE_ARGUMENTS,
    apply_rope_arguments,
    freeze_rope,
    short_window,
    tabulate_long_rope,
)
from tokenwire_backends.transformers.trial import Attempts
from tokenwire_backends.transformers.weights import is_quantized, load_weights

log = logging.getLogger(__name__)


class TorchSetup:
    def __init__(self, options: LoadOptions, checkpoint: Checkpoint, *, gpu_path: bool) -> None:
        """Load the weights. Call this on the engine thread."""
        apply_rope_arguments(checkpoint.config, options.engine_args)
        self._options, self._checkpoint = options, checkpoint
        self.device = device = choose_device(options.device)
        dtype = choose_dtype(options.dtype, device)
        self._threads = options.threads or host.usable_threads()
        torch.set_num_threads(self._threads)
        if device.type == "cuda":
            set_up_cuda(device)
        self.gpu = gpu_path or device.type == "cuda"
        if self.gpu:
            keep_compiled_code_in(host.compile_cache(options.compile_cache))

        obstacle = _obstacle_to_prepacking(checkpoint, options, device)
        if obstacle and options.quantize:
            raise LoadError(f"--quantize {options.quantize} {obstacle}")
        prepack = not (obstacle or self.gpu)
        library, offloading = _load_kernels(options) if prepack else None, None
        if prepack and options.max_memory:
            offloading = _own_offloading(checkpoint, options, device, dtype, library)
            prepack, library = bool(offloading), library if offloading else None
        self.model = model = load_weights(
            checkpoint, options, dtype, device, library, prepack=prepack, offloading=offloading
        )
        self.offloaded_bytes: int = getattr(model, "offloaded_bytes", 0)
        if self.offloaded_bytes:
            log.info("each step reads %d MiB of offloaded weights", self.offloaded_bytes >> 20)
        # This is set if the context goes beyond LongRoPE's short window.
        self.short_window = None
        window, context = short_window(checkpoint.config), options.context_length or 0
        if window and window < context <= (checkpoint.window or context) and not checkpoint.pooling:
            tabulate_long_rope(model, window, context, device)
            self.short_window = window
        freeze_rope(model)
        stored = None
        if is_quantized(model):
            stored, prepack, library = checkpoint.quantization, False, None
        self.library = library
        self.weights = options.quantize or stored or str(model.dtype).removeprefix("torch.")
        self._uncompiled = ("compiled", "compiled-kernels") if prepack and not library else ()

    def engine_threads(self) -> EngineThreads | None:
        on_cpu = self.device.type == "cpu"
        return EngineThreads(self._threads, torch.set_num_threads) if on_cpu else None

    def info(self, path: str, attempts: Attempts, **served: Any) -> ModelInfo:
        """Log how the model runs, and return its info with the fields in `served`."""
        quantize, where = self._options.quantize, (self.weights, self.device, self._threads, path)
        log.info("transformers: %s on %s, %d threads, on the %s path", *where)
        if self.library:
            _advise_on_int8(self.library, quantized=bool(quantize))
        info = self._checkpoint.info(
            device=str(self.device),
            quantization=self.weights,
            execution_path=path,
            fallbacks=(*self._uncompiled, *attempts.failures),
            versions={"torch": str(torch.__version__), "transformers": transformers.__version__},
            **served,
        )
        if rope := {k: v for k, v in self._options.engine_args.items() if k in ROPE_ARGUMENTS}:
            info = varied(info, json.dumps(rope, sort_keys=True))
        return varied(info, quantize) if quantize else info


def _obstacle_to_prepacking(
    checkpoint: Checkpoint, options: LoadOptions, device: torch.device
) -> str:
    """Return why the linear layers cannot be prepacked, or an empty string if they can."""
    if device.type != "cpu":
        return f"is for a CPU, and the model is on {device}; leave it out, or add --device cpu"
    if checkpoint.quantization and options.quantize:
        return f"needs float weights, and these are {checkpoint.quantization}; leave it out"
    return ""


def _own_offloading(
    checkpoint: Checkpoint,
    options: LoadOptions,
    device: torch.device,
    dtype: torch.dtype | str,
    library: Library | None,
) -> Offloading | None:
    offloading = Offloading.of(options, device)
    if not (
        obstacle := offloading.obstacle(checkpoint, dtype) if library else "there are no kernels"
    ):
        return offloading
    if options.quantize:
        raise LoadError(
            f"--quantize {options.quantize} cannot offload this model, since {obstacle}"
        )
    log.warning("accelerate offloads this model, which is slower, since %s", obstacle)
    return None


def _load_kernels(options: LoadOptions) -> Library | None:
    try:
        library = Library(Compiler(options.compile_cache))
        check_linear_kernels(library)
    except CompileError as error:
        log.warning("serving uncompiled, which is several times slower: %s", error)
        return None
    return library


def _advise_on_int8(library: Library, *, quantized: bool) -> None:
    if library.int8_instructions and quantized:
        log.info("int8 products use %s", library.int8_instructions)
    elif library.int8_instructions:
        log.info("--quantize int8 is faster on this CPU, and changes the answers slightly")
    elif quantized:
        log.warning("this CPU has no fast int8 kernel, so --quantize int8 saves only memory")
