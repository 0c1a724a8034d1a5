"""What every kind of model starts with: a device, threads, compiled kernels and its weights."""

import json
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import transformers

from tokenwire_backends.errors import LoadError
from tokenwire_backends.interface import ModelInfo
from tokenwire_backends.loading import host
from tokenwire_backends.loading.checkpoint import Checkpoint, varied
from tokenwire_backends.options import INT8_IF_POSSIBLE, LoadOptions
from tokenwire_backends.runtime.cores import EngineThreads
from tokenwire_backends.transformers.device import choose_device, choose_dtype, set_up_cuda
from tokenwire_backends.transformers.gpu.compiler import keep_compiled_code_in
from tokenwire_backends.transformers.loading.placement import Offloading, placement_arguments
from tokenwire_backends.transformers.loading.rope import (
    ROPE_ARGUMENTS,
    apply_rope_arguments,
    freeze_rope,
    short_window,
    tabulate_long_rope,
)
from tokenwire_backends.transformers.loading.weights import load_weights
from tokenwire_backends.transformers.verify import Attempts

log = logging.getLogger(__name__)


class TorchSetup:
    def __init__(self, options: LoadOptions, checkpoint: Checkpoint, *, gpu_path: bool) -> None:
        """Load the weights. Call this on the engine thread."""
        apply_rope_arguments(checkpoint.config, options.engine_args)
        self._options, self._checkpoint = options, checkpoint
        self._finish_compiling: Callable[[], None] = lambda: None
        self.device = device = choose_device(options.device)
        dtype = choose_dtype(options.dtype, device)
        self._threads = options.threads or host.usable_threads()
        self._thread_setters: list[Callable[[int], None]] = [torch.set_num_threads]
        self._use_threads(self._threads)
        if device.type == "cuda":
            set_up_cuda(device)
        self.gpu = gpu_path or device.type == "cuda"
        if self.gpu:
            keep_compiled_code_in(host.private_folder(host.compile_cache(options.compile_cache)))

        obstacle = _obstacle_to_kernels(checkpoint, options, device)
        if options.quantize == INT8_IF_POSSIBLE:
            self._options = options = replace(options, quantize=None if obstacle else "int8")
            obstacle = _obstacle_to_kernels(checkpoint, options, device)
        if obstacle and options.quantize:
            raise LoadError(f"--quantize {options.quantize} {obstacle}")
        if options.kv_dtype and (self.gpu or device.type != "cpu"):
            where = f"is for a CPU, and the model is on {'the GPU path' if gpu_path else device}"
            raise LoadError(f"--kv-dtype {options.kv_dtype} {where}; leave it out")
        self.has_kernels, offloading = not (obstacle or self.gpu), None
        if self.has_kernels and options.max_memory:
            offloading = self._own_offloading(dtype)
            self.has_kernels = bool(offloading)
        placement = {} if offloading else placement_arguments(options, device)
        self.offloaded_bytes = 0
        # This says whether our own kernels multiply by quantized weights.
        self.quantized = bool(options.quantize)
        if self.has_kernels:
            self.model = model = self._load_packed(dtype, offloading)
        else:
            self.model = model = load_weights(checkpoint, options, dtype, **placement)
        if self.offloaded_bytes:
            log.info("each step reads %d MiB of offloaded weights", self.offloaded_bytes >> 20)
        # This is set if the context goes beyond LongRoPE's short window.
        self.short_window = None
        window, context = short_window(checkpoint.config), options.context_length or 0
        if window and window < context <= (checkpoint.window or context) and not checkpoint.pooling:
            tabulate_long_rope(model, window, context, device)
            self.short_window = window
        freeze_rope(model)
        stored = checkpoint.quantization if self.quantized or _is_quantized(model) else None
        self.weights = options.quantize or stored or str(model.dtype).removeprefix("torch.")

    def _own_offloading(self, dtype: torch.dtype | str) -> Offloading | None:
        offloading = Offloading.of(self._options, self.device)
        if not (obstacle := offloading.obstacle(self._checkpoint, dtype)):
            return offloading
        if quantize := self._options.quantize:
            raise LoadError(f"--quantize {quantize} cannot offload this model, since {obstacle}")
        log.warning("accelerate offloads this model, which is slower, since %s", obstacle)
        return None

    def _load_packed(self, dtype: torch.dtype | str, offloading: Offloading | None) -> Any:
        # Only a CPU needs llvmlite, which these import.
        from tokenwire_backends.transformers.cpu.compiler.isa import ISA
        from tokenwire_backends.transformers.cpu.compiler.jit import COMPILER
        from tokenwire_backends.transformers.cpu.threads import set_threads
        from tokenwire_backends.transformers.loading.lazy import LazyWeights
        from tokenwire_backends.transformers.loading.packing import pack_model
        from tokenwire_backends.transformers.loading.quantized.tensors import find_quantized

        checkpoint, options = self._checkpoint, self._options
        self._thread_setters.append(set_threads)
        set_threads(self._threads)
        COMPILER.cache = host.private_folder(host.compile_cache(options.compile_cache))
        stored = find_quantized(checkpoint)
        self._finish_compiling, lazy = COMPILER.finish, LazyWeights(checkpoint.weights, stored)
        self.quantized |= bool(stored)
        with nullcontext() if checkpoint.quantization and not stored else lazy.loading():
            model = load_weights(checkpoint, options, dtype, as_floats=bool(stored))
        if _is_quantized(model):
            self.has_kernels = False
            return model
        log.info("the kernels use the instruction set %s", ISA.name)
        if ISA.features and not (options.quantize or checkpoint.quantization):
            log.info("--quantize int8 is faster on this CPU, and changes the answers slightly")
        elif not ISA.features and options.quantize:
            log.warning("this CPU has no fast int8 kernel, so --quantize int8 saves only memory")
        dtype = dtype if isinstance(dtype, torch.dtype) else model.dtype
        self.offloaded_bytes = pack_model(model, lazy, dtype, options.quantize, offloading)
        return model

    def kv_dtype(self) -> torch.dtype:
        """Return the type that a generating model's cache takes if its path can keep that."""
        dtype: torch.dtype = torch.float16 if self.quantized else self.model.dtype
        if self._options.kv_dtype:
            dtype = getattr(torch, self._options.kv_dtype)
        elif self.quantized and self.has_kernels:
            from tokenwire_backends.transformers.cpu.compiler.isa import ISA

            dtype = torch.int8 if ISA.features else dtype
        return dtype

    def pack(self, model: Any) -> None:
        """Put another, small model on the same kernels as this one."""
        if self.has_kernels:
            from tokenwire_backends.transformers.loading.lazy import LazyWeights
            from tokenwire_backends.transformers.loading.packing import pack_model

            pack_model(model, LazyWeights([], None), model.dtype, self._options.quantize, None)

    def finish(self) -> None:
        """Free what only loading and the checks at start have needed."""
        self._finish_compiling()
        host.return_freed_memory()

    def engine_threads(self) -> EngineThreads | None:
        on_cpu = self.device.type == "cpu"
        return EngineThreads(self._threads, self._use_threads) if on_cpu else None

    def _use_threads(self, count: int) -> None:
        for setter in self._thread_setters:
            setter(count)

    def info(self, path: str, attempts: Attempts, **served: Any) -> ModelInfo:
        """Log how the model runs, and return its info with the fields in `served`."""
        quantize, where = self._options.quantize, (self.weights, self.device, self._threads, path)
        log.info("transformers: %s on %s, %d threads, on the %s path", *where)
        info = self._checkpoint.info(
            device=str(self.device),
            quantization=self.weights,
            execution_path=path,
            fallbacks=tuple(name for name in attempts.failures if name != path),
            versions={"torch": str(torch.__version__), "transformers": transformers.__version__},
            **served,
        )
        if rope := {k: v for k, v in self._options.engine_args.items() if k in ROPE_ARGUMENTS}:
            info = varied(info, json.dumps(rope, sort_keys=True))
        return varied(info, quantize) if quantize else info


def _is_quantized(model: Any) -> bool:
    """The library dequantizes FP8 and MXFP4 as it loads, where it has no kernels for them."""
    return bool(getattr(model, "is_quantized", False))


def _obstacle_to_kernels(checkpoint: Checkpoint, options: LoadOptions, device: torch.device) -> str:
    """Return why the linear layers cannot be packed, or an empty string if they can."""
    if device.type != "cpu":
        return f"is for a CPU, and the model is on {device}; leave it out, or add --device cpu"
    if checkpoint.quantization and options.quantize:
        return f"needs float weights, and these are {checkpoint.quantization}; leave it out"
    return ""
