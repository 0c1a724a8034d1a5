"""What a model computes for one token. It needs no torch, and it can be pickled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tokenwire_backends.transformers.cpu.compiler.arguments import Array
from tokenwire_backends.transformers.cpu.compiler.jit import Stage, stage
from tokenwire_backends.transformers.cpu.compiler.rows import RowOp, View
from tokenwire_backends.transformers.cpu.kernels.launch import Kernel
from tokenwire_backends.transformers.cpu.memory import aligned

# This takes `Temporaries`, and a matrix with a row for each token for each input and output.
Build: TypeAlias = Callable[..., list[Stage]]


@dataclass(eq=False)
class Buffer:
    """The storage of a tensor, as floats. Each token has its own, unless it is a constant."""

    size: int
    constant: Array | None = None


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
    dtype: str = "float32"
    min_rows: int = 0


class Temporaries(dict[Any, Array]):
    def __missing__(self, key: tuple[str, Temporary, int]) -> Array:
        _field, (width, dtype, min_rows), rows = key
        return self.setdefault(key, aligned(max(rows, min_rows), width, dtype=dtype))


@dataclass(frozen=True, eq=False)
class Kernels:
    """Kernels that share one record. Calling this builds their stages."""

    each: Sequence[Kernel]
    matrices: str  # These fields take the inputs and the outputs.
    # Any other may be a `Temporary`, or a function that returns an array. That is for a mapped
    # file, and for the cache, which can be resized between two builds.
    fields: Mapping[str, Any]

    def __call__(self, temporaries: Temporaries, *given: Array) -> list[Stage]:
        bound = dict(zip(self.matrices.split(), given, strict=True))
        for name, value in self.fields.items():
            if isinstance(value, Temporary):
                value = temporaries[name, value, len(given[0])]
            bound[name] = value() if callable(value) else value
        return [stage(kernel, **bound) for kernel in self.each]
