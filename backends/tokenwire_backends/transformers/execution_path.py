"""Pick the fastest way of running a step that reproduces the model's own forward pass.

Architectures are too many to list and keep growing, so each path is tried on the model itself, with
its final layers and adapters. The object that passes is the one that serves.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from tokenwire_backends.errors import LoadError, first_line
from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sampler import Logits
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.adapters import Adapters
from tokenwire_backends.transformers.attention import TorchKvPool
from tokenwire_backends.transformers.cpu.attention import NativeKvPool
from tokenwire_backends.transformers.cpu.compiled import CompiledModel
from tokenwire_backends.transformers.cpu.library import Library
from tokenwire_backends.transformers.packed import PackedModel
from tokenwire_backends.transformers.serial import SerialModel

log = logging.getLogger(__name__)

TorchModel: TypeAlias = PackedModel | SerialModel

_TRIAL_SIZES = Sizes(context_length=32, slots=2, cache_tokens=48, batch_tokens=32)
# The trial's sequence is fed in these chunks. It crosses from one KV block into an earlier one.
_TRIAL_CHUNKS = ((0, 3), (3, 17), (17, 18))
_TRIAL_LENGTH = _TRIAL_CHUNKS[-1][1]


def choose_path(
    model: Any,
    adapters: Adapters,
    device: torch.device,
    library: Library | None,
    sample_ids: list[int],
    *,
    quantized: bool,
) -> tuple[str, TorchModel]:
    """Return the path's name and the model on it, which is yet to be given its sizes."""
    ids = (sample_ids * _TRIAL_LENGTH)[:_TRIAL_LENGTH]
    with torch.inference_mode():
        output = model(input_ids=torch.tensor([ids], device=device))
    expected = output.logits[0].float().cpu().numpy()
    # Two runs round their activations differently, which in 8 or 16 bits moves logits by 3 to 5%.
    tolerance = 0.15 if quantized else 1e-3 if model.dtype == torch.float32 else 0.1
    kv_dtype = torch.float16 if quantized else model.dtype

    own_attention, objection = model.config._attn_implementation, ""
    for name, make in _candidates(model, adapters, device, library, kv_dtype):
        try:
            candidate = make()
            candidate.resize(_TRIAL_SIZES)
            # A neighbour with a LoRA changes how the whole step runs.
            for adapter in ("", *adapters.loras[:1]):
                error = _relative_error(_trial(candidate, ids, adapter), expected, model.dtype)
                if not error <= tolerance:
                    raise ValueError(f"its logits differ from a plain forward pass by {error:.1%}")
        except Exception as error:
            model.set_attn_implementation(own_attention)
            objection, earlier = first_line(error), objection
            if objection != earlier:
                log.warning("this model cannot take the %s path: %s", name, objection)
        else:
            return name, candidate
    name = type(model).__name__
    raise LoadError(f"{name} cannot generate step by step ({objection}); serve another model")


def _candidates(
    model: Any,
    adapters: Adapters,
    device: torch.device,
    library: Library | None,
    kv_dtype: torch.dtype,
) -> Iterator[tuple[str, Callable[[], TorchModel]]]:
    packed, serial = (partial(kind, model, adapters, device) for kind in (PackedModel, SerialModel))
    if library:
        pool = NativeKvPool(library, kv_dtype)
        yield "compiled", partial(CompiledModel, model, adapters, library, pool)
        yield "compiled-kernels", partial(packed, pool)
    yield "uncompiled", partial(packed, TorchKvPool(kv_dtype, device))
    yield "serial", serial
    yield "serial", partial(serial, token_by_token=True)


def _trial(model: TorchModel, ids: list[int], neighbour_adapter: str) -> Logits:
    """Compute the logits of `ids` in chunks, behind an unrelated neighbour."""
    rows = []
    for step, (start, stop) in enumerate(_TRIAL_CHUNKS):
        neighbour = Segment(0, step, [ids[-1 - step]], 0, neighbour_adapter, block_table=[1])
        own = Segment(1, start, ids[start:stop], stop - start, block_table=[2, 0])
        rows.append(model.forward([neighbour, own]).copy())
    model.free(0)
    model.free(1)
    return np.concatenate(rows)


def _relative_error(actual: Logits, expected: Logits, dtype: torch.dtype) -> float:
    # An offset that a whole row shares means nothing, and can be large enough to hide a fault. In
    # 16 bits it stays, since the logits' own rounding grows with it.
    if dtype == torch.float32:
        actual, expected = (rows - rows.mean(axis=1, keepdims=True) for rows in (actual, expected))
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
