"""The operators that a packed row cannot leave to the model's own code, in plain torch.

These run on any device, and are the references for a device that has kernels. Of the five,
`torch.nn.Linear` is the reference for the product, and the library's own module for experts.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tokenwire_backends.transformers.attention import AttentionInputs, PagedAttention
from tokenwire_backends.transformers.batch import ForwardBatch, Lora
from tokenwire_backends.transformers.cache import BLOCK_SIZE, Pool

_CHUNK_TOKENS = 64


class Operators:
    """The operators of one model, with its cache. Each tensor starts with the token's dimension."""

    batch: ForwardBatch
    # If no KV is read after its own layer, all layers of one shape can use the same blocks.
    shares_layers = False
    # In Gemma 4, an image's tokens attend to each other only in the layers with a window.
    causal_without_window = False

    def __init__(self, kv_dtype: torch.dtype, device: torch.device) -> None:
        self.kv_dtype, self.device = kv_dtype, device
        self.blocks, self.states = Pool(device), Pool(device)
        self._first_inputs: dict[int, AttentionInputs] = {}
        self._owners: dict[int, int] = {}

    def begin(self, batch: ForwardBatch) -> None:
        """Get ready for a forward pass. Layers are told apart by the order of their calls."""
        self.batch, self._calls = batch, 0
        self._paged: PagedAttention | None = None

    def add_lora(self, weights: Lora, inputs: Tensor, output: Tensor) -> Tensor:
        """Add each row's own LoRA to a linear layer's output, which may be changed in place."""
        for adapter, rows in self.batch.lora_rows.items():
            own, index = (
                slice(*weights.starts[adapter : adapter + 2]),
                torch.tensor(rows, device=self.device),
            )
            output.index_add_(0, index, inputs[index] @ weights.down[own].T @ weights.up[own])
        return output

    def attention(self, inputs: AttentionInputs) -> Tensor:
        """Store the layer's keys and values, and return its output as [token, head, size]."""
        if (layer := self._next_layer()) not in self._owners:
            self._first_inputs[layer] = inputs
            alike = (
                each for each, first in self._first_inputs.items() if self._shares(first, inputs)
            )
            self._owners[layer] = next(alike)
        return self._attend(
            self._owners[layer], self.shares_layers or self._owners[layer] == layer, inputs
        )

    def convolution(self, inputs: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
        """Convolve each channel with its own past. `weights` is [tap, channel], oldest first."""
        output, taps = torch.empty_like(inputs, dtype=torch.float32), len(weights)
        for rows, state in self._with_states((taps - 1, inputs.shape[1])):
            window = torch.cat([state, inputs[rows]], 1)
            output[rows] = (window.unfold(1, taps, 1) * weights.T).sum(-1) + bias
            state[:] = window[:, rows.shape[1] :]
        return output

    def recurrence(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        logs: Tensor,
        rates: Tensor | None = None,
    ) -> Tensor:
        """Run gated linear attention, of which Mamba is a case. All tensors are float32.

        For each token and head, `state = decay * state + outer(key, value)`, and the output is
        `query @ state`. With `rates`, the delta rule writes `rate * (value - key @ state)` in the
        place of the value. `logs` are those of the decays: [token, head, key or 1, value or 1].
        """
        heads, output = values.shape[1], torch.empty_like(values)
        inputs = [each.repeat_interleave(heads // keys.shape[1], 1) for each in (queries, keys)]
        inputs += values, logs, *(() if rates is None else [rates[..., None]])
        # With one decay for a head, many tokens can go through matrix products at once.
        chunk = _CHUNK_TOKENS if logs.shape[2:] == (1, 1) else 1
        for group, state in self._with_states((heads, keys.shape[2], values.shape[2])):
            for rows in group.split(chunk, 1):
                output[rows] = _scan(state, *(each[rows].transpose(1, 2) for each in inputs))
        return output

    def _attend(self, owner: int, stores: bool, inputs: AttentionInputs) -> Tensor:
        """Attend to the pool of the layer `owner`, which needs the new KV if `stores` is set."""
        self._paged = self._paged or PagedAttention(self.batch, self.device)
        keys, values = self._kv(owner, inputs)
        return self._paged.attend(keys, values, inputs, self._is_causal(inputs))

    def _kv(self, owner: int, inputs: AttentionInputs) -> list[Tensor]:
        """Return a layer's keys and values, as [block, token, head, size]."""
        shapes = enumerate((BLOCK_SIZE, *each.shape[1:]) for each in (inputs.keys, inputs.values))
        return [self.blocks.tensor((owner, part), shape, self.kv_dtype) for part, shape in shapes]

    def _is_causal(self, inputs: AttentionInputs) -> bool:
        """Tell whether a layer ignores the batch's visible ends."""
        return self.causal_without_window and not inputs.window

    def _shares(self, first: AttentionInputs, later: AttentionInputs) -> bool:
        """The last layers of Gemma 3n and 4 are given the very keys and values of earlier ones."""
        key: Any = Tensor.size if self.shares_layers else Tensor.data_ptr
        return all(key(first[part]) == key(later[part]) for part in (1, 2))

    def _next_layer(self) -> int:
        self._calls += 1
        return self._calls

    def _with_states(self, shape: tuple[int, ...]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each group's rows, as [sequence, token], and its states, which are written back."""
        states = self.states.tensor(self._next_layer(), shape)
        for group in self.batch.groups():
            first_rows, _, positions, _, slots = torch.tensor(group, device=self.device).T
            state = states[slots].where(positions.view(-1, *[1] * len(shape)) > 0, 0)
            yield first_rows[:, None] + torch.arange(group[0].tokens, device=self.device), state
            states[slots] = state


def _scan(state: Tensor, q: Tensor, k: Tensor, v: Tensor, logs: Tensor, rate: Any = None) -> Tensor:
    """Advance `state` in place by a chunk. The other tensors are [sequence, head, token, ...]."""
    if logs.shape[2] == 1:
        state *= logs[:, :, 0].exp()
        logs = torch.zeros_like(logs)
    # These give the decay from the chunk's start to each token, and from one token to another.
    logs = logs[..., 0, :1].cumsum(2)
    since_start, between = logs.exp(), (logs - logs.mT).tril().exp().tril()
    if rate is not None:  # What a token writes depends on what the earlier ones wrote.
        overlaps, v = rate * (k @ k.mT) * between, rate * (v - k * since_start @ state)
        v = torch.linalg.solve_triangular(overlaps, v, upper=False, unitriangular=True)
    output = q * since_start @ state + (q @ k.mT * between) @ v
    state[:] = state * since_start[:, :, -1:] + (k * between[:, :, -1:].mT).mT @ v
    return output.transpose(1, 2)
