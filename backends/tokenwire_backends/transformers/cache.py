"""The memory of all sequences: KV in blocks, and recurrent states in slots.

`KvCacheManager`, not a pool, knows which blocks and slots are in use.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

BLOCK_SIZE = 16


class Pool:
    """Tensors whose first dimension is the block or the slot. Each is made at its first use.

    Shapes are learnt from the model's calls, since configurations name them in too many ways.
    """

    def __init__(self, allocate: Callable[..., Any]) -> None:
        """`allocate(*shape, dtype)` makes a tensor of torch's or an array of NumPy's."""
        self._allocate = allocate
        self.resize(0)

    def resize(self, size: int) -> None:
        """Take this many blocks or slots, and drop all that the pool holds."""
        self.size, self._tensors = size, dict[Hashable, Any]()

    def tensor(self, key: Hashable, shape: Sequence[int], dtype: Any = "float32") -> Any:
        if key not in self._tensors:
            self._tensors[key] = self._allocate(self.size, *shape, dtype=dtype)
        return self._tensors[key]

    @property
    def entry_bytes(self) -> int:
        """Return the size of one block or slot, which is known once a batch has run."""
        return sum(tensor[0].nbytes for tensor in self._tensors.values())

    def copy(self, source: int, target: int) -> None:
        for each in self._tensors.values():
            each[target] = each[source]
