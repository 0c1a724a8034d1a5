"""What a kernel is, and what every kernel is told about the batch."""

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tokenwire_backends.transformers.cpu.compiler.arguments import Table
from tokenwire_backends.transformers.cpu.compiler.tiles import Pointer

_Function = TypeVar("_Function", bound=Callable[..., Any])

JITTED: list[Callable[..., Any]] = []
SCRATCH_FLOATS = 2**23  # Each thread has this much memory of its own, resident only once used.


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    first_row: int
    tokens: int
    position: int
    table: int  # The sequence's block table starts at this index of `Batch.block_tables`.
    slot: int


class LoraRow(NamedTuple):
    row: int
    adapter: int


class Batch(NamedTuple):
    rows: int
    sequence_count: int
    sequences: Table[Span]
    span_count: int
    spans: Table[Span]  # These are the sequences, cut into pieces for attention.
    splits: int  # If this is above 1, each partition of a history may be a task of its own.
    threads: int
    block_tables: Pointer
    window_tables: Pointer  # Layers with a window read these, which have the same layout.
    draft_slots: Pointer  # The state after a draft token goes to this slot. Any other row has -1.
    # If `bidirectional` is set, each row attends to the positions before its visible end.
    bidirectional: int
    causal_without_window: int  # If this is set, only the layers with a window heed those ends.
    visible_ends: Pointer
    lora_count: int
    lora_rows: Table[LoraRow]


class Kernel(NamedTuple):
    """A function of `(arguments, batch, inner, outer, scratch)`, which does one task of a grid.

    `grid(arguments, batch)` gives the two sizes. Tasks run in any order and on any thread, and
    those with one `outer` tend to share a thread.
    """

    function: Callable[..., None]
    grid: Callable[[Any, Batch], tuple[int, int]]

    @property
    def name(self) -> str:
        return f"{self.function.__module__}:{self.function.__name__}"

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


def jit(function: _Function) -> _Function:
    """Mark a function for Numba, which compiles it anew for each integer constant it is given."""
    JITTED.append(function)
    return function


def kernel(grid: Callable[[Any, Batch], tuple[int, int]]) -> Callable[[Any], Kernel]:
    return lambda function: Kernel(jit(function), jit(grid))


@jit
def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor
