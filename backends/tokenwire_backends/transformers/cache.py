"""The memory of all sequences: KV in blocks, and recurrent states in slots.

`KvCacheManager`, not a pool, knows which blocks and slots are in use.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

BLOCK_SIZE = 16


class Pool:
    """Tensors whose first dimension is the block or the slot. Each is made at its first use.

    Shapes are learnt from the model's calls, since configurations name them in too many ways.
    """

    def __init__(self, device: torch.device) -> None:
        self.allocate: Callable[..., Tensor] = partial(torch.empty, device=device)
        self.resize(0)

    def resize(self, size: int) -> None:
        """Take this many blocks or slots, and drop all that the pool holds."""
        self.size, self._tensors = size, dict[Hashable, Tensor]()

    def tensor(self, key: Hashable, shape: Sequence[int], dtype: Any = torch.float32) -> Tensor:
        if key not in self._tensors:
            self._tensors[key] = self.allocate(self.size, *shape, dtype=dtype)
        return self._tensors[key]

    @property
    def entry_bytes(self) -> int:
        """Return the size of one block or slot, which is known once a batch has run."""
        return sum(tensor[0].nbytes for tensor in self._tensors.values())

    @torch.inference_mode()
    def copy(self, source: int, target: int) -> None:
        if tensors := self._tensors.values():
            torch._foreach_copy_(
                [each[target] for each in tensors], [each[source] for each in tensors]
            )
