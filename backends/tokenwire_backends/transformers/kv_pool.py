"""The KV blocks of all sequences, and the attention that reads them."""

from abc import ABC, abstractmethod
from array import array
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
    window: int | None = None  # A token sees only those that are fewer positions away than this.
    soft_cap: float | None = None
    # Each head has one sink, which is the attention score of a key whose value is zero.
    sinks: torch.Tensor | None = None
    # The positions are cut into chunks of this length, and a token sees only its own chunk.
    chunk: int | None = None


class KvPool(ABC):
    """The KV blocks of every layer. `KvCacheManager`, not the pool, knows which are in use."""

    # If no KV is read after its own layer, all layers of one shape can use the same blocks.
    shares_layers = False
    # In Gemma 4, an image's tokens attend to each other only in the layers with a window.
    causal_without_window = False

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self.blocks = 0
        self._layers: list[LayerPool] = []
        self._next_layer = 0
        self._first_inputs: list[AttentionInputs] = []

    @property
    def bytes_per_token(self) -> int:
        """Return the size of one token's KV, which is known once a batch has run."""
        return sum(tensor[0].nbytes for tensor in self._tensors()) // BLOCK_SIZE

    def resize(self, tokens: int) -> None:
        """Size the pool for `tokens`, and drop all that it holds."""
        self.blocks, self._layers = -(-tokens // BLOCK_SIZE), []

    @torch.inference_mode()
    def copy_block(self, source: int, target: int) -> None:
        copy_rows(self._tensors(), source, target)

    def layer(self, index: int, inputs: AttentionInputs) -> LayerPool:
        # Shapes are learnt from the first batch, since configurations name them in too many ways.
        if index == len(self._first_inputs):
            self._first_inputs.append(inputs)
        if index == len(self._layers):
            _, kv_heads, key_size = inputs.keys.shape
            owner = self._owner_of_kv(index)
            shape = kv_heads, key_size, inputs.values.shape[2]
            self._layers.append(self._layers[owner] if owner < index else self._new_layer(*shape))
        return self._layers[index]

    def begin(self, segments: Sequence[Segment]) -> None:
        """Get ready for a forward pass over these segments."""
        self._next_layer = 0

    def attend(self, inputs: AttentionInputs) -> torch.Tensor:
        """Store the next layer's keys and values, and return its output as [token, head, size]."""
        self._next_layer += 1
        return self._attend(self.layer(self._next_layer - 1, inputs), inputs)

    def _is_causal(self, inputs: AttentionInputs) -> bool:
        """Tell whether a layer ignores the segments' bidirectional ranges."""
        return self.causal_without_window and not inputs.window

    def _tensors(self) -> list[torch.Tensor]:
        return list(dict.fromkeys(tensor for layer in self._layers for tensor in layer))

    def _owner_of_kv(self, index: int) -> int:
        """Return the first layer that is given this one's keys and values, and so can share a pool.

        The last layers of Gemma 3n and 4 attend to the KV of earlier ones.
        """
        if self.shares_layers:
            shapes = [(each.keys.shape, each.values.shape) for each in self._first_inputs]
            return shapes.index(shapes[index])
        places = [(each.keys.data_ptr(), each.values.data_ptr()) for each in self._first_inputs]
        return places.index(places[index])

    def _new_layer(self, kv_heads: int, key_size: int, value_size: int) -> LayerPool:
        """Allocate one layer's pool. A block is [token, head, size] unless a subclass differs."""
        shape = (self.blocks, BLOCK_SIZE, kv_heads)
        return (
            torch.empty(*shape, key_size, dtype=self._dtype, device=self._device),
            torch.empty(*shape, value_size, dtype=self._dtype, device=self._device),
        )

    @abstractmethod
    def _attend(self, layer: LayerPool, inputs: AttentionInputs) -> torch.Tensor: ...


def visible_ends(segments: Sequence[Segment]) -> "array[int] | None":
    """Return the position before which each token's attention ends, or `None` if all are causal."""
    if not any(segment.bidirectional for segment in segments):
        return None
    ends = array("i")
    for segment in segments:
        start, stop = segment.start, segment.start + len(segment.token_ids)
        offset = len(ends) - start
        ends.extend(range(start + 1, stop + 1))
        for block in segment.bidirectional:
            if tokens := range(max(block.start, start), min(block.stop, stop)):
                filled = array("i", [tokens.stop]) * len(tokens)
                ends[offset + tokens.start : offset + tokens.stop] = filled
    return ends


def copy_rows(tensors: Sequence[torch.Tensor], source: int, target: int) -> None:
    """Copy one index of the first dimension to another, in each tensor."""
    if tensors:
        torch._foreach_copy_([each[target] for each in tensors], [each[source] for each in tensors])
