"""Memory on transparent huge pages, which a step reads with fewer address translations."""

import math
import mmap
from contextlib import suppress

import torch

_CHUNK_BYTES = 256 * 2**20
_ALIGNMENT = 64


def huge_zeros(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor whose pages become resident only when they are first written."""
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # This system has no such pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class Arena:
    """An allocator that lays weights end to end, since many are smaller than a huge page."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, size: int) -> torch.Tensor:
        size += -size % _ALIGNMENT
        if size > len(self._free):
            self._free = huge_zeros(max(size, _CHUNK_BYTES), dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size:]
        return taken
