"""Run kernels on torch's tensors, or record them while a model is traced."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from tokenwire_backends.transformers.cpu.compiler.arguments import Arguments, Array
from tokenwire_backends.transformers.cpu.compiler.jit import batch_arguments
from tokenwire_backends.transformers.cpu.graph import Build, Kernels, Temporaries
from tokenwire_backends.transformers.cpu.kernels.launch import Kernel
from tokenwire_backends.transformers.cpu.threads import Pipeline

RECORDER: ContextVar[Callable[..., None] | None] = ContextVar("recorder", default=None)


def as_array(tensor: Tensor) -> Array:
    """Return the same memory as kernels take it."""
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def kernels(each: Sequence[Kernel], matrices: str, **fields: Any) -> Kernels:
    arrays = {name: as_array(value) for name, value in fields.items() if torch.is_tensor(value)}
    return Kernels(each, matrices, fields | arrays)


def launch(
    build: Build,
    inputs: Sequence[Tensor],
    output: Tensor | Sequence[int],
    describe: Callable[[], Arguments] | None = None,
    *,
    writes_cache: bool = False,
) -> Tensor:
    """Run an operator's kernels now, or add them to the graph that is being traced.

    Each tensor has a token in its first dimension. `output` is float32, or a token's shape for it.
    `describe` gives the batch, to an operator that needs more of it than the number of rows.
    """
    rows, record = len(inputs[0]), RECORDER.get()
    if not isinstance(output, Tensor):
        # A trace goes on with these values, so they must be valid.
        output = (torch.zeros if record else torch.empty)(rows, *output, dtype=torch.float32)
    outputs = [output] if output.numel() else []
    if record:
        record(build, [each.contiguous() for each in inputs], outputs, writes_cache)
    elif rows:
        tensors = [*(each.float().contiguous() for each in inputs), *outputs]
        stages = build(Temporaries(), *(as_array(each).reshape(rows, -1) for each in tensors))
        Pipeline(stages).run(describe() if describe else batch_arguments(rows=rows))
    return output
