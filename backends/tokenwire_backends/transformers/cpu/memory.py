"""Memory on transparent huge pages, which a step reads with fewer address translations."""

import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from tokenwire_backends.transformers.cpu.compiler.arguments import Array

_CHUNK_BYTES = 256 * 2**20
_ALIGNMENT = 64
_PADDING_BYTES = 256  # A kernel may read a panel that starts within the array.


def aligned(*shape: int, dtype: str = "float32") -> Array:
    """Return an array that starts at a cache line, and whose elements are not set."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.int8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def huge_zeros(*shape: int, dtype: str) -> Array:
    """Return an array whose pages become resident only when they are first written."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, count * np.dtype(dtype).itemsize + _PADDING_BYTES, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # This system has no such pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(shape)


class Tiles(NamedTuple):
    """Some panels of a layer's packed weights. A panel holds those of a few outputs."""

    panels: range
    memory: Array
    fetch: Callable[[], int] | None = None  # Offloaded tiles have this, and an empty `memory`.


class Arena:
    """An allocator that lays weights end to end, since many are smaller than a huge page."""

    offloaded_bytes = 0

    def __init__(self) -> None:
        self._free = aligned(0, dtype="int8")

    def store(
        self,
        panels: int,
        panel_bytes: int,
        pack: Callable[[range, Array], None],
        *,
        weights: int,
    ) -> Iterator[Tiles]:
        """Keep a layer of this many `weights`. `pack` writes some of its panels to zeros."""
        pack(range(panels), memory := self.zeros(panels * panel_bytes))
        yield Tiles(range(panels), memory)

    def zeros(self, size: int) -> Array:
        size += -size % _ALIGNMENT
        if size > len(self._free):
            self._free = huge_zeros(max(size, _CHUNK_BYTES), dtype="int8")
        taken, self._free = self._free[:size], self._free[size:]
        return taken
