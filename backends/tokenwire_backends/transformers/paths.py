"""Pick the fastest way of running a step that reproduces the model's own forward pass.

Architectures are too many to list and keep growing, so each path is tried on the model itself, with
its final layers and adapters. The object that passes is the one that serves.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TypeVar

import torch

from tokenwire_backends.transformers.gpu.attention import TritonOperators
from tokenwire_backends.transformers.loading.setup import TorchSetup
from tokenwire_backends.transformers.model import PackedModel
from tokenwire_backends.transformers.ops import Operators
from tokenwire_backends.transformers.verify import Attempts

_Model = TypeVar("_Model", bound=PackedModel)


def choose_packed_path(
    setup: TorchSetup,
    kv_dtype: torch.dtype,
    attempts: Attempts,
    make: Callable[[Operators], _Model],
    check: Callable[[_Model], None],
    absorb: Callable[[ExitStack], None] | None = None,
) -> tuple[str, _Model] | None:
    """Return a path's name and the model on it, or `None` if the model must run serially.

    `absorb` makes the model cache its latent. It is tried on the chosen path, so it costs no path.
    """

    def start(name: str, operators: type[Operators], undo: ExitStack) -> _Model:
        # Only the CPU's kernels keep the cache in integers.
        is_lacking = kv_dtype == torch.int8 and operators is Operators
        candidate = make(operators(torch.float16 if is_lacking else kv_dtype, setup.device))
        candidate.patch(undo)
        if name == "compiled":
            candidate.compile()
        check(candidate)
        return candidate

    for name, operators in _ladder(setup):
        with attempts.attempt(name, f"the {name} path") as undo:
            chosen = start(name, operators, undo)
            break
    else:
        return None
    if absorb:
        with attempts.attempt("latent-cache", "the latent cache") as undo:
            absorb(undo)
            chosen = start(name, operators, undo)
    return name, chosen


def _ladder(setup: TorchSetup) -> Iterator[tuple[str, type[Operators]]]:
    if setup.gpu:
        yield "gpu", TritonOperators
    if setup.has_kernels:
        from tokenwire_backends.transformers.cpu.operators import CpuOperators

        yield from (("compiled", CpuOperators), ("uncompiled", CpuOperators))
    yield "uncompiled", Operators
