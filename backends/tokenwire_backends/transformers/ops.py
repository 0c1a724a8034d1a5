"""The operators that a packed row cannot leave to the model's own code, in plain torch.

These run on any device, and are the references for a device that has kernels. Of the five,
`torch.nn.Linear` is the reference for the product, and the library's own module for experts.
"""

from collections.abc import Iterator
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from tokenwire_backends.transformers.attention import AttentionGroup, AttentionInputs, attend
from tokenwire_backends.transformers.batch import ForwardBatch, Lora, groups
from tokenwire_backends.transformers.cache import BLOCK_SIZE, Pool

_CHUNK_TOKENS = 64


class _TorchPool(Pool):
    @torch.inference_mode()
    def copy(self, source: int, target: int) -> None:
        if tensors := self._tensors.values():
            torch._foreach_copy_(
                [each[target] for each in tensors], [each[source] for each in tensors]
            )


class Operators:
    """The operators of one model, with its cache. Each tensor starts with the token's dimension."""

    batch: ForwardBatch
    # If no KV is read after its own layer, all layers of one shape can use the same blocks.
    shares_layers = False
    # In Gemma 4, an image's tokens attend to each other only in the layers with a window.
    causal_without_window = False

    def __init__(self, kv_dtype: torch.dtype, device: torch.device) -> None:
        self.kv_dtype, self.device = kv_dtype, device
        self.blocks: Pool = _TorchPool(partial(torch.empty, device=device))
        self.states: Pool = _TorchPool(partial(torch.empty, device=device))
        self._first_inputs: dict[int, AttentionInputs] = {}
        self._owners: dict[int, int] = {}

    @cached_property
    def window_blocks(self) -> Pool:
        """Return the pool of the layers that have a sliding window."""
        return self.blocks.twin()

    def begin(self, batch: ForwardBatch) -> None:
        """Get ready for a forward pass. Layers are told apart by the order of their calls."""
        self.batch, self._calls = batch, 0
        # All layers share these, since each upload makes the host wait for the device.
        self._upload = cache(partial(torch.tensor, device=self.device))
        self._groups: dict[int | None, list[AttentionGroup]] = {}  # These are by window.

    def add_lora(self, weights: Lora, inputs: Tensor, output: Tensor) -> Tensor:
        """Add each row's own LoRA to a linear layer's output, which may be changed in place."""
        for adapter, rows in self.batch.lora_rows.items():
            if len(down := weights.down[own := slice(*weights.starts[adapter : adapter + 2])]):
                index = self._upload(tuple(rows))
                output.index_add_(0, index, inputs[index] @ down.T @ weights.up[own])
        return output

    def attention(self, inputs: AttentionInputs) -> Tensor:
        """Store the layer's keys and values, and return its output as [token, head, size]."""
        if (layer := self._next_layer()) not in self._owners:
            self._first_inputs[layer] = inputs
            earlier = self._first_inputs.items()
            self._owners[layer] = next(n for n, first in earlier if self._shares(first, inputs))
        owner = self._owners[layer]
        return self._attend(owner, self.shares_layers or owner == layer, inputs)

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
        # Unless decays differ by value, many tokens can go through matrix products at once.
        chunk = _CHUNK_TOKENS if logs.shape[3] == 1 else 1
        for group, state in self._with_states((heads, keys.shape[2], values.shape[2])):
            for rows in group.split(chunk, 1):
                output[rows] = _scan(state, *(each[rows].transpose(1, 2) for each in inputs))
        return output

    def _attend(self, owner: int, stores: bool, inputs: AttentionInputs) -> Tensor:
        """Attend to the pool of the layer `owner`. Without `stores`, it already has the new KV."""
        if (window := inputs.window) not in self._groups:
            self._groups[window] = [
                AttentionGroup(self.batch, spans, window, self.device)
                for spans in groups(self.batch.sequences, by_length=True)
            ]
        return attend(
            self._groups[window], self._kv(owner, inputs), inputs, self._is_causal(inputs)
        )

    def _kv(self, owner: int, inputs: AttentionInputs) -> list[Tensor]:
        """Return a layer's keys and values, as [block, token, head, size]."""
        shapes = enumerate((BLOCK_SIZE, *each.shape[1:]) for each in (inputs.keys, inputs.values))
        pool = self._pool(inputs)
        return [pool.tensor((owner, part), shape, self.kv_dtype) for part, shape in shapes]

    def _pool(self, inputs: AttentionInputs) -> Pool:
        if not inputs.window:
            return self.blocks
        self.window_blocks.window = max(self.window_blocks.window, inputs.window)
        return self.window_blocks

    def _is_causal(self, inputs: AttentionInputs) -> bool:
        """Tell whether a layer ignores the batch's visible ends."""
        return self.causal_without_window and not inputs.window

    def _shares(self, first: AttentionInputs, later: AttentionInputs) -> bool:
        """Tell whether two layers can have one pool, as the last ones of Gemma 3n and 4 can."""
        key: Any = Tensor.size if self.shares_layers else Tensor.data_ptr
        same_kv = all(key(first[part]) == key(later[part]) for part in (1, 2))
        return same_kv and self._pool(first) is self._pool(later)

    def _next_layer(self) -> int:
        self._calls += 1
        return self._calls

    def _with_states(self, shape: tuple[int, ...]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each group's rows, as [sequence, token], and its states, which are written back."""
        states = self.states.tensor(self._next_layer(), shape, torch.float32)
        for group, targets in self.batch.state_steps():
            first_rows, _, positions, _, slots = self._upload(tuple(group)).T
            state = states[slots].where(positions.view(-1, *[1] * len(shape)) > 0, 0)
            yield first_rows[:, None] + torch.arange(group[0].tokens, device=self.device), state
            states[self._upload(tuple(targets))] = state


def _scan(state: Tensor, q: Tensor, k: Tensor, v: Tensor, logs: Tensor, rate: Any = None) -> Tensor:
    """Advance `state` in place by a chunk. The other tensors are [sequence, head, token, ...]."""
    if logs.shape[2] == 1:
        state *= logs[:, :, 0].exp()
        logs = torch.zeros_like(logs[..., :1, :1])
    # These give the decay from the chunk's start to each token, and from one token to another.
    logs = logs[..., 0].cumsum(2)
    since_start, between = logs.exp(), (logs[:, :, :, None] - logs[:, :, None]).clamp(max=0).exp()

    def overlaps(x: Tensor) -> Tensor:
        if between.shape[-1] == 1:
            return (x @ k.mT * between[..., 0]).tril()
        return (x[:, :, :, None] * k[:, :, None] * between).sum(-1).tril()

    if rate is not None:  # What a token writes depends on what the earlier ones wrote.
        v = rate * (v - k * since_start @ state)
        v = torch.linalg.solve_triangular(rate * overlaps(k), v, upper=False, unitriangular=True)
    output = q * since_start @ state + overlaps(q) @ v
    state[:] = state * since_start[:, :, -1:].mT + (k * between[:, :, -1]).mT @ v
    return output.transpose(1, 2)
