"""Memory on transparent huge pages, which a step reads with fewer address translations."""

import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

_CHUNK_BYTES = 256 * 2**20
_ALIGNMENT = 64
_PADDING_BYTES = 256  # A kernel may read a panel that starts within the tensor.


def huge_zeros(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor whose pages become resident only when they are first written."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, count * dtype.itemsize + _PADDING_BYTES, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # This system has no such pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)[:count].view(shape)


class Tiles(NamedTuple):
    """Some panels of a layer's packed weights. A panel holds those of a few outputs."""

    panels: range
    memory: torch.Tensor
    fetch: Callable[[], int] | None = None  # Offloaded tiles have this, and an empty `memory`.


class Arena:
    """An allocator that lays weights end to end, since many are smaller than a huge page."""

    offloaded_bytes = 0

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.int8)

    def store(
        self,
        panels: int,
        panel_bytes: int,
        pack: Callable[[range, torch.Tensor], None],
        *,
        weights: int,
    ) -> Iterator[Tiles]:
        """Keep a layer of this many `weights`. `pack` writes some of its panels to zeros."""
        pack(range(panels), memory := self.zeros(panels * panel_bytes))
        yield Tiles(range(panels), memory)

    def zeros(self, size: int) -> torch.Tensor:
        size += -size % _ALIGNMENT
        if size > len(self._free):
            self._free = huge_zeros(max(size, _CHUNK_BYTES), dtype=torch.int8)
        taken, self._free = self._free[:size], self._free[size:]
        return taken
