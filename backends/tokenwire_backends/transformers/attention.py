"""Paged attention in plain torch, for any device. It gathers a history that is not contiguous."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import scaled_dot_product_attention

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.kv_pool import (
    BLOCK_SIZE,
    AttentionInputs,
    KvPool,
    LayerPool,
    visible_ends,
)

# These are the indices of a sequence's tokens in the pool, with the pool's blocks laid end to end.
_Places: TypeAlias = NDArray[np.int64]

# Shorter histories all go in one group: padding them costs less than another call.
_SHORT_HISTORY = 255


class TorchKvPool(KvPool):
    def begin(self, segments: Sequence[Segment]) -> None:
        super().begin(segments)
        # Sequences attend together if they add equally many tokens to histories of a like length.
        members: defaultdict[tuple[int, int], list[tuple[int, _Places]]] = defaultdict(list)
        new_places, offset = [], 0
        for segment in segments:
            count = len(segment.token_ids)
            starts = np.array(segment.block_table, np.int64) * BLOCK_SIZE
            places = np.add.outer(starts, np.arange(BLOCK_SIZE)).ravel()[: segment.start + count]
            members[count, max(places.size, _SHORT_HISTORY).bit_length()].append((offset, places))
            new_places.append(places[segment.start :])
            offset += count
        self._new_places = torch.from_numpy(np.concatenate(new_places)).to(self._device)
        self._groups = [_Group(count, group, self._device) for (count, _), group in members.items()]
        if ends := visible_ends(segments):
            of_rows = torch.tensor(ends, device=self._device)
            for group in self._groups:
                group.visible_ends = of_rows[group.rows]

    def _attend(self, layer: LayerPool, inputs: AttentionInputs) -> torch.Tensor:
        queries, keys, values, *_ = inputs
        key_pool, value_pool = (
            pool.flatten(0, 1).index_copy_(0, self._new_places, new.to(self._dtype))
            for pool, new in zip(layer, (keys, values), strict=True)
        )
        shared = key_pool, value_pool, inputs, self._is_causal(inputs)
        if len(self._groups) == 1:
            return self._groups[0].attend(queries, *shared)
        output = queries.new_empty(*queries.shape[:2], values.shape[-1])
        for group in self._groups:
            output[group.rows] = group.attend(queries[group.rows], *shared)
        return output


class _Group:
    def __init__(
        self, count: int, members: list[tuple[int, _Places]], device: torch.device
    ) -> None:
        offsets, histories = zip(*members, strict=True)
        self._count = count
        self._lengths = [places.size for places in histories]
        self._device = device
        self.visible_ends: torch.Tensor | None = None
        self._masks: dict[tuple[int | None, int | None, int, bool], torch.Tensor | None] = {}
        self.rows = torch.from_numpy(np.add.outer(offsets, np.arange(count)).ravel()).to(device)
        # Rows are padded with a position in use, since a masked NaN from an unwritten one would
        # still spread.
        table = np.empty((len(members), max(self._lengths)), np.int64)
        for row, places in zip(table, histories, strict=True):
            row[: places.size], row[places.size :] = places, places[-1]
        places = table.ravel()
        self._span = slice(places[0], places[-1] + 1) if (np.diff(places) == 1).all() else None
        self._places = torch.from_numpy(places).to(device)

    def attend(
        self,
        queries: torch.Tensor,
        key_pool: torch.Tensor,
        value_pool: torch.Tensor,
        inputs: AttentionInputs,
        causal: bool,
    ) -> torch.Tensor:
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
        unfolded: torch.Tensor = output.unflatten(2, (sharing, count)).permute(0, 3, 1, 2, 4)
        return unfolded.reshape(size * count, kv_heads * sharing, -1)

    def _read(self, pool: torch.Tensor) -> torch.Tensor:
        places = pool[self._span] if self._span else pool.index_select(0, self._places)
        return places.view(len(self._lengths), -1, *pool.shape[1:]).transpose(1, 2)

    def _mask(self, inputs: AttentionInputs, sharing: int, causal: bool) -> torch.Tensor | None:
        key = inputs.window, inputs.chunk, sharing, causal
        if key not in self._masks:
            self._masks[key] = self._make_mask(*key, inputs.queries.dtype)
        return self._masks[key]

    def _make_mask(
        self, window: int | None, chunk: int | None, sharing: int, causal: bool, dtype: torch.dtype
    ) -> torch.Tensor | None:
        longest, device = max(self._lengths), self._device
        if self._count == 1 and min(self._lengths) == longest <= (window or chunk or longest):
            return None
        lengths = torch.tensor(self._lengths, device=device)[:, None, None, None]
        query_positions = lengths + torch.arange(-self._count, 0, device=device)[:, None]
        key_positions = torch.arange(longest, device=device)
        ends = query_positions + 1 if causal or self.visible_ends is None else self.visible_ends
        hidden = key_positions >= ends.view_as(query_positions)
        if window:
            hidden |= (key_positions - query_positions).abs() >= window
        if chunk:
            hidden |= key_positions < query_positions // chunk * chunk
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return mask if self._count == 1 else mask.repeat(1, 1, sharing, 1)


def _attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    inputs: AttentionInputs,
) -> torch.Tensor:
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
