"""Paged attention in plain torch, for any device. It gathers a history that is not contiguous."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tokenwire_backends.transformers.batch import ForwardBatch, Span
from tokenwire_backends.transformers.cache import BLOCK_SIZE


class AttentionInputs(NamedTuple):
    """The inputs of one layer's attention. The tensors are [token, head, size]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float
    window: int | None = None  # A token sees only those that are fewer positions away than this.
    soft_cap: float | None = None
    # Each head has one sink, which is the attention score of a key whose value is zero.
    sinks: Tensor | None = None
    # The positions are cut into chunks of this length, and a token sees only its own chunk.
    chunk: int | None = None


def attend(
    groups: list["AttentionGroup"], pools: list[Tensor], inputs: AttentionInputs, causal: bool
) -> Tensor:
    """Store a batch's keys and values in their two pools, and attend to those."""
    if len(groups) == 1:
        return groups[0].attend(pools, inputs, causal)
    output = inputs.queries.new_empty(*inputs.queries.shape[:2], inputs.values.shape[-1])
    for group in groups:
        output[group.rows] = group.attend(pools, inputs, causal)
    return output


class AttentionGroup:
    """Sequences that add equally many tokens to histories of a like length."""

    def __init__(
        self, batch: ForwardBatch, spans: list[Span], window: int | None, device: torch.device
    ) -> None:
        """The group serves layers with this `window`, and reads nothing that has left it."""
        first_rows, counts, starts, tables, _ = np.array(spans).T[..., None]
        oldest = np.maximum(starts - window + 1, 0) if window else np.zeros_like(starts)
        self._count, self._lengths = spans[0].tokens, (starts + counts - oldest)[:, 0].tolist()
        self._oldest, self._window, self._device = oldest[:, 0].tolist(), window, device
        self._masks: dict[tuple[int | None, int, bool], Tensor | None] = {}
        # Rows are padded with a position in use, since a masked NaN from an unwritten one would
        # still spread.
        positions = np.minimum(oldest + np.arange(max(self._lengths)), starts + counts - 1)
        entries = np.array(batch.window_tables if window else batch.block_tables, np.int64)
        places = entries[tables + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        new = np.arange(self._count)
        indices = first_rows + new, places, np.take_along_axis(places, starts - oldest + new, 1)
        tensors = (torch.from_numpy(each.ravel()).to(device) for each in indices)
        rows, self._places, self._new_places = tensors
        self.rows = slice(None) if len(rows) == batch.rows else rows
        is_contiguous = (np.diff(places.ravel()) == 1).all()
        self._span = slice(places[0, 0], places[-1, -1] + 1) if is_contiguous else None
        ends = batch.visible_ends
        self._visible_ends = torch.tensor(ends, device=device)[self.rows] if ends else None

    def attend(self, pools: list[Tensor], inputs: AttentionInputs, causal: bool) -> Tensor:
        queries = inputs.queries[self.rows]
        key_pool, value_pool = (
            pool.flatten(0, 1).index_copy_(0, self._new_places, new[self.rows].to(pool.dtype))
            for pool, new in zip(pools, (inputs.keys, inputs.values), strict=True)
        )
        size, count = len(self._lengths), self._count
        kv_heads = key_pool.shape[1]
        sharing = queries.shape[1] // kv_heads
        # Query heads that share a KV head become extra queries, so keys are never repeated.
        folded = queries.reshape(size, count, kv_heads, sharing, -1).permute(0, 2, 3, 1, 4)
        output = _attention(
            folded.flatten(2, 3),
            self._read(key_pool).to(queries.dtype),
            self._read(value_pool).to(queries.dtype),
            self._mask(inputs, sharing, causal),
            inputs,
        )
        unfolded: Tensor = output.unflatten(2, (sharing, count)).permute(0, 3, 1, 2, 4)
        return unfolded.reshape(size * count, kv_heads * sharing, -1)

    def _read(self, pool: Tensor) -> Tensor:
        places = pool[self._span] if self._span else pool.index_select(0, self._places)
        return places.view(len(self._lengths), -1, *pool.shape[1:]).transpose(1, 2)

    def _mask(self, inputs: AttentionInputs, sharing: int, causal: bool) -> Tensor | None:
        key = inputs.chunk, sharing, causal
        if key not in self._masks:
            self._masks[key] = self._make_mask(*key, inputs.queries.dtype)
        return self._masks[key]

    def _make_mask(
        self, chunk: int | None, sharing: int, causal: bool, dtype: torch.dtype
    ) -> Tensor | None:
        longest, window, device = max(self._lengths), self._window, self._device
        in_one_chunk = not chunk or max(self._oldest) + longest <= chunk
        if self._count == 1 and min(self._lengths) == longest and in_one_chunk:
            return None
        bounds = torch.tensor([self._oldest, self._lengths], device=device)
        oldest, lengths = bounds[:, :, None, None, None]
        query_positions = oldest + lengths + torch.arange(-self._count, 0, device=device)[:, None]
        key_positions = oldest + torch.arange(longest, device=device)
        ends = query_positions + 1 if causal or self._visible_ends is None else self._visible_ends
        hidden = key_positions >= ends.view_as(query_positions)
        if window:
            hidden |= (key_positions - query_positions).abs() >= window
        if chunk:
            hidden |= key_positions < query_positions // chunk * chunk
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return mask if self._count == 1 else mask.repeat(1, 1, sharing, 1)


def _attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    inputs: AttentionInputs,
) -> Tensor:
    cap, sinks = inputs.soft_cap, inputs.sinks
    if not cap and sinks is None:
        return scaled_dot_product_attention(queries, keys, values, mask, scale=inputs.scale)
    scores = (queries @ keys.mT).float() * inputs.scale
    if cap:
        scores = (scores / cap).tanh() * cap
    if mask is not None:
        scores += mask
    totals = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        _, kv_heads, rows, _ = queries.shape
        by_row = sinks.repeat_interleave(kv_heads * rows // len(sinks)).view(kv_heads, rows, 1)
        totals = totals.logaddexp(by_row.float())
    return (scores - totals).exp().to(values.dtype) @ values
