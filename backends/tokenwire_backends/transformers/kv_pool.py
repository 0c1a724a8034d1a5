"""One pool of KV cells for all sequences, so that none reserves a whole context."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from tokenwire_backends.runtime.runner import Segment

Cells: TypeAlias = NDArray[np.int64]


class KvPool:
    """A cell holds one token's keys and values in every layer. Sequences may share cells."""

    def __init__(self, capacity: int) -> None:
        self._users = np.zeros(capacity, np.int32)
        self._cells: defaultdict[int, Cells] = defaultdict(lambda: np.empty(0, np.int64))
        self._layers: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def bytes_per_token(self) -> int:
        return sum(tensor[0].nbytes for layer in self._layers for tensor in layer)

    def cells_of(self, slot: int) -> Cells:
        """By position."""
        return self._cells[slot]

    def grow(self, segments: Sequence[Segment]) -> Cells:
        """Give each new token a cell. Taking the lowest leaves the rest of the pool untouched, and
        so not resident."""
        counts = [len(segment.token_ids) for segment in segments]
        new = np.flatnonzero(self._users == 0)[: sum(counts)]
        if new.size < sum(counts):
            raise MemoryError("the KV pool is full")
        self._users[new] = 1
        for segment, cells in zip(segments, np.split(new, np.cumsum(counts[:-1])), strict=True):
            self._cells[segment.slot] = np.concatenate([self._cells[segment.slot], cells])
        return new

    def share(self, source: int, target: int, length: int) -> None:
        self._cells[target] = self._cells[source][:length]
        self._users[self._cells[target]] += 1

    def trim(self, slot: int, length: int) -> None:
        self._users[self._cells[slot][length:]] -= 1
        self._cells[slot] = self._cells[slot][:length]

    def store(
        self, layer: int, cells: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Write [token, head, size] tensors into `cells`, and return the layer's whole pool."""
        if layer == len(self._layers):
            # Shapes are learnt from the first batch; configurations name them in too many ways.
            capacity = self._users.size
            pools = (new.new_empty(capacity, *new.shape[1:]) for new in (keys, values))
            self._layers.append((next(pools), next(pools)))
        key_pool, value_pool = self._layers[layer]
        return key_pool.index_copy_(0, cells, keys), value_pool.index_copy_(0, cells, values)
