"""Pick the fastest way of running a step that reproduces the model's own forward pass.

Architectures are too many to list and keep growing, so each path is tried on the model itself, with
its final layers and adapters. The object that passes is the one that serves.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeAlias

import torch

from tokenwire_backends.errors import LoadError
from tokenwire_backends.transformers.adapters import Adapters
from tokenwire_backends.transformers.attention import TorchKvPool
from tokenwire_backends.transformers.cpu.attention import NativeKvPool
from tokenwire_backends.transformers.cpu.compiled import CompiledModel
from tokenwire_backends.transformers.cpu.library import Library
from tokenwire_backends.transformers.gpu.model import GpuModel
from tokenwire_backends.transformers.hybrid import HybridModel
from tokenwire_backends.transformers.mixers import find_mixers
from tokenwire_backends.transformers.model import TorchModel
from tokenwire_backends.transformers.packed import PackedModel
from tokenwire_backends.transformers.serial import SerialModel
from tokenwire_backends.transformers.trial import FLOAT32_TOLERANCE, TRIAL_SIZES, Trial

# A path is made with a stack, on which it pushes what undoes its changes to the model.
Candidate: TypeAlias = tuple[str, Callable[[ExitStack], TorchModel]]


def choose_path(model: Any, paths: Iterable[Candidate], trial: Trial) -> tuple[str, TorchModel]:
    """Return the path's name and the model on it, which is yet to be given its sizes."""
    for name, make in paths:
        with trial.attempt(name, f"the {name} path") as undo:
            candidate = make(undo)
            candidate.resize(TRIAL_SIZES)
            trial.check(candidate)
            return name, candidate
    cause, name = trial.failures["serial"], type(model).__name__
    raise LoadError(f"{name} cannot generate step by step ({cause}); serve another model")


def candidate_paths(
    model: Any,
    adapters: Adapters,
    device: torch.device,
    library: Library | None,
    trial: Trial,
    *,
    quantized: bool,
    gpu: bool,
) -> Iterator[Candidate]:
    """Yield the paths that are worth a try, fastest first."""
    packed: Callable[..., TorchModel] = partial(PackedModel, model, adapters, device)
    packed_on_kernels = packed
    if find_mixers(model):
        packed = partial(HybridModel, model, adapters, device)
        packed_on_kernels = partial(packed, library=library)
    kv_dtype = torch.float16 if quantized else model.dtype
    if gpu:
        yield "gpu", partial(GpuModel, model, adapters, device)
    if library:
        pool = NativeKvPool(library, kv_dtype)
        yield "compiled", partial(CompiledModel, model, adapters, library, pool)
        yield "compiled-kernels", partial(packed_on_kernels, NativeKvPool(library, kv_dtype))
    yield "uncompiled", partial(packed, TorchKvPool(kv_dtype, device))
    yield "serial", lambda _: _serial(model, adapters, device, trial)


def _serial(model: Any, adapters: Adapters, device: torch.device, trial: Trial) -> SerialModel:
    """Continue a sequence in chunks, unless the model is right only token by token.

    Mamba drops its recurrent state before a chunk. The tolerance of 16 bits would let that pass, so
    the error of single tokens shows how much is due to rounding.
    """
    chunked = SerialModel(model, adapters, device)
    single = SerialModel(model, adapters, device, token_by_token=True)
    with suppress(Exception):  # Some models refuse a chunk outright.
        error = trial.error_of(chunked)
        if error <= FLOAT32_TOLERANCE or error <= 2 * trial.error_of(single):
            return chunked
    return single
