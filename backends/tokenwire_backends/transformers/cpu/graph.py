"""What a model computes for one token, and the launch of kernels that are recorded or run."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from tokenwire_backends.transformers.cpu.compiler.arguments import Arguments
from tokenwire_backends.transformers.cpu.compiler.jit import Stage, batch_arguments, stage
from tokenwire_backends.transformers.cpu.compiler.rows import RowOp, View
from tokenwire_backends.transformers.cpu.kernels.launch import Kernel
from tokenwire_backends.transformers.cpu.threads import Pipeline

# This takes `Temporaries`, and a matrix with a row for each token for each input and output.
Build: TypeAlias = Callable[..., list[Stage]]
RECORDER: ContextVar[Callable[..., None] | None] = ContextVar("recorder", default=None)


@dataclass(eq=False)
class Buffer:
    """The storage of a tensor, as floats. Each token has its own, unless it is a constant."""

    size: int
    constant: torch.Tensor | None = None


class KernelOp(NamedTuple):
    build: Build
    inputs: list[View]
    outputs: list[View]
    writes_cache: bool


class Graph(NamedTuple):
    inputs: dict[str, View]
    ops: list[RowOp | KernelOp]
    output: View


class Temporary(NamedTuple):
    """Memory for each token, which other operators may use before and after."""

    width: int
    dtype: torch.dtype = torch.float32
    min_rows: int = 0


class Temporaries(dict[Any, torch.Tensor]):
    def __missing__(self, key: tuple[str, Temporary, int]) -> torch.Tensor:
        _field, (width, dtype, min_rows), rows = key
        return self.setdefault(key, torch.empty(max(rows, min_rows), width, dtype=dtype))


def kernels(each: Sequence[Kernel], matrices: str, **fields: Any) -> Build:
    """Return the builder of kernels that share one record.

    `matrices` names the fields that take the inputs and outputs. Any other may be a `Temporary`,
    or a function that returns a tensor of the cache, which can be resized between two builds.
    """

    def build(temporaries: Temporaries, *given: torch.Tensor) -> list[Stage]:
        bound = dict(zip(matrices.split(), given, strict=True))
        for name, value in fields.items():
            if isinstance(value, Temporary):
                value = temporaries[name, value, len(given[0])]
            bound[name] = value() if callable(value) else value
        return [stage(kernel, **bound) for kernel in each]

    return build


def launch(
    build: Build,
    inputs: Sequence[torch.Tensor],
    output: torch.Tensor | Sequence[int],
    describe: Callable[[], Arguments] | None = None,
    *,
    writes_cache: bool = False,
) -> torch.Tensor:
    """Run an operator's kernels now, or add them to the graph that is being traced.

    Each tensor has a token in its first dimension. `output` is float32, or a token's shape for it.
    `describe` gives the batch, to an operator that needs more of it than the number of rows.
    """
    rows, record = len(inputs[0]), RECORDER.get()
    if not isinstance(output, torch.Tensor):
        # A trace goes on with these values, so they must be valid.
        output = (torch.zeros if record else torch.empty)(rows, *output, dtype=torch.float32)
    outputs = [output] if output.numel() else []
    if record:
        record(build, [each.contiguous() for each in inputs], outputs, writes_cache)
    elif rows:
        tensors = [*(each.float().contiguous() for each in inputs), *outputs]
        stages = build(Temporaries(), *(each.view(rows, -1) for each in tensors))
        Pipeline(stages).run(describe() if describe else batch_arguments(rows=rows))
    return output
