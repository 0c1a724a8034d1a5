"""The KV blocks of all sequences, and the attention that reads them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from tokenwire_backends.runtime.runner import Segment

BLOCK_SIZE = 16

# A layer's pool holds its keys and its values. The first dimension of each is the block.
LayerPool: TypeAlias = tuple[torch.Tensor, torch.Tensor]


class AttentionInputs(NamedTuple):
    """The inputs of one layer's attention. The tensors are [token, head, size]."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    # Each head has one sink, which is the attention score of a key whose value is zero.
    sinks: torch.Tensor | None = None


class KvPool(ABC):
    """The KV blocks of every layer. `KvCacheManager`, not the pool, knows which are in use."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self.blocks = 0
        self._layers: list[LayerPool] = []
        self._next_layer = 0

    @property
    def bytes_per_token(self) -> int:
        """Return the size of one token's KV, which is known once a batch has run."""
        return sum(tensor[0].nbytes for layer in self._layers for tensor in layer) // BLOCK_SIZE

    def resize(self, tokens: int) -> None:
        """Size the pool for `tokens`, and drop all that it holds."""
        self.blocks, self._layers = -(-tokens // BLOCK_SIZE), []

    @torch.inference_mode()
    def copy_block(self, source: int, target: int) -> None:
        pools = [tensor for layer in self._layers for tensor in layer]
        torch._foreach_copy_([pool[target] for pool in pools], [pool[source] for pool in pools])

    def layer(self, index: int, inputs: AttentionInputs) -> LayerPool:
        # Shapes are learnt from the first batch, since configurations name them in too many ways.
        if index == len(self._layers):
            _, kv_heads, key_size = inputs.keys.shape
            self._layers.append(self._new_layer(kv_heads, key_size, inputs.values.shape[2]))
        return self._layers[index]

    def begin(self, segments: Sequence[Segment]) -> None:
        """Get ready for a forward pass over these segments."""
        self._next_layer = 0

    def attend(self, inputs: AttentionInputs) -> torch.Tensor:
        """Store the next layer's keys and values, and return its output as [token, head, size]."""
        self._next_layer += 1
        return self._attend(self.layer(self._next_layer - 1, inputs), inputs)

    def _new_layer(self, kv_heads: int, key_size: int, value_size: int) -> LayerPool:
        """Allocate one layer's pool. A block is [token, head, size] unless a subclass differs."""
        shape = (self.blocks, BLOCK_SIZE, kv_heads)
        return (
            torch.empty(*shape, key_size, dtype=self._dtype, device=self._device),
            torch.empty(*shape, value_size, dtype=self._dtype, device=self._device),
        )

    @abstractmethod
    def _attend(self, layer: LayerPool, inputs: AttentionInputs) -> torch.Tensor: ...
