"""Pick the fastest way of running a step that reproduces the model's own forward pass.

Architectures are too many to list and keep growing, so each path is tried on the model itself, with
its final layers and adapters. The object that passes is the one that serves.
"""

from collections.abc import Callable, Iterable, Iterator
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
from tokenwire_backends.transformers.model import TorchModel
from tokenwire_backends.transformers.packed import PackedModel
from tokenwire_backends.transformers.serial import SerialModel
from tokenwire_backends.transformers.trial import TRIAL_SIZES, Trial

Candidate: TypeAlias = tuple[str, Callable[[], TorchModel]]


def choose_path(model: Any, paths: Iterable[Candidate], trial: Trial) -> tuple[str, TorchModel]:
    """Return the path's name and the model on it, which is yet to be given its sizes."""
    own_attention = model.config._attn_implementation
    for name, make in paths:
        with trial.attempt(name, f"the {name} path") as undo:
            undo.callback(model.set_attn_implementation, own_attention)
            candidate = make()
            candidate.resize(TRIAL_SIZES)
            trial.check(candidate)
            trial.failures.pop(name, None)  # The serial path has two tries.
            return name, candidate
    cause, name = trial.failures["serial"], type(model).__name__
    raise LoadError(f"{name} cannot generate step by step ({cause}); serve another model")


def candidate_paths(
    model: Any,
    adapters: Adapters,
    device: torch.device,
    library: Library | None,
    *,
    quantized: bool,
    gpu: bool,
) -> Iterator[Candidate]:
    """Yield the paths that are worth a try, fastest first."""
    packed, serial = (partial(kind, model, adapters, device) for kind in (PackedModel, SerialModel))
    kv_dtype = torch.float16 if quantized else model.dtype
    if gpu:
        yield "gpu", partial(GpuModel, model, adapters, device)
    if library:
        pool = NativeKvPool(library, kv_dtype)
        yield "compiled", partial(CompiledModel, model, adapters, library, pool)
        yield "compiled-kernels", partial(packed, pool)
    yield "uncompiled", partial(packed, TorchKvPool(kv_dtype, device))
    yield "serial", serial
    yield "serial", partial(serial, token_by_token=True)
