"""The memory of all sequences: KV in blocks, and recurrent states in slots.

`KvCacheManager`, not a pool, knows which blocks and slots are in use.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

from tokenwire_backends.runtime.runner import Segment

BLOCK_SIZE = 16
MAX_DRAFT_STATES = 8


class Pool:
    """Tensors whose first dimension is the block or the slot. Each is made at its first use.

    Shapes are learnt from the model's calls, since configurations name them in too many ways.
    """

    window = 0  # This is the longest sliding window of the layers whose blocks it holds.

    def __init__(self, allocate: Callable[..., Any]) -> None:
        """`allocate(*shape, dtype)` makes a tensor of torch's or an array of NumPy's."""
        self._allocate = allocate
        self.resize(0)

    def resize(self, size: int) -> None:
        """Take this many blocks or slots, and drop all that the pool holds."""
        self.size, self._tensors = size, dict[Hashable, Any]()

    def twin(self) -> Self:
        """Return an empty pool of the same kind and size."""
        (pool := type(self)(self._allocate)).resize(self.size)
        return pool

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


class StateTable:
    """Which entry of the states' pool holds each slot's state.

    The state after each draft token goes to an entry of its own, so a rollback copies nothing.
    """

    def __init__(self, slots: int) -> None:
        self.slots, self.entries = slots, slots + MAX_DRAFT_STATES
        # A slot has the state before its draft, and then the one after each draft token.
        self._chains = [[entry] for entry in range(slots)]
        self._lengths = [0] * slots
        self._free = list(reversed(range(slots, self.entries)))

    def __getitem__(self, slot: int) -> int:
        return self._chains[slot][-1]

    def advance(self, segment: Segment) -> list[int]:
        """Return the entry that the segment starts from, and one for each of its draft tokens."""
        if segment.draft_tokens < len(segment.token_ids):
            self.settle(segment.slot)
        entries = [self[segment.slot], *(self._free.pop() for _ in range(segment.draft_tokens))]
        self._chains[segment.slot] += entries[1:]
        self._lengths[segment.slot] = segment.start + len(segment.token_ids)
        return entries

    def truncate(self, slot: int, length: int) -> None:
        if not 0 <= (rejected := self._lengths[slot] - length) < len(self._chains[slot]):
            raise ValueError("a recurrent state can go back only within a draft")
        self.settle(slot, rejected)
        self._lengths[slot] = length

    def settle(self, slot: int, rejected: int = 0) -> None:
        """Keep only the state from before the last `rejected` tokens."""
        chain = self._chains[slot]
        self._chains[slot] = [chain.pop(-1 - rejected)]
        self._free += chain
