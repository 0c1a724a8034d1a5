"""Attention for many sequences packed into one row of tokens, against the KV pool.

Every other layer works token by token, so the model's own code runs them on the packed row with no
padding. Only attention needs to know where one sequence ends and the next begins.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.kv_pool import Cells, KvPool

# Shorter histories all go in one group: padding them costs less than another call.
_SHORT_HISTORY = 255


class PackedBatch:
    """What attention needs for one forward pass, worked out once for all layers."""

    def __init__(self, segments: Sequence[Segment], pool: KvPool, device: torch.device) -> None:
        self._pool = pool
        self._new_cells = torch.from_numpy(pool.grow(segments)).to(device)
        self._layer = 0
        # Sequences attend together if they add equally many tokens to histories of a like length.
        members: defaultdict[tuple[int, int], list[tuple[int, Cells]]] = defaultdict(list)
        offset = 0
        for segment in segments:
            cells, count = pool.cells_of(segment.slot), len(segment.token_ids)
            members[count, max(cells.size, _SHORT_HISTORY).bit_length()].append((offset, cells))
            offset += count
        self._groups = [_Group(count, group, device) for (count, _), group in members.items()]

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """The next layer's attention. All tensors are [token, head, size]."""
        pools = self._pool.store(self._layer, self._new_cells, keys, values)
        self._layer += 1
        if len(self._groups) == 1:
            return self._groups[0].attend(queries, *pools, scale, window)
        output = queries.new_empty(*queries.shape[:2], values.shape[-1])
        for group in self._groups:
            output[group.rows] = group.attend(queries[group.rows], *pools, scale, window)
        return output


class _Group:
    def __init__(self, count: int, members: list[tuple[int, Cells]], device: torch.device) -> None:
        offsets, histories = zip(*members, strict=True)
        self._count = count
        self._lengths = [cells.size for cells in histories]
        self._device = device
        self._masks: dict[tuple[int | None, int], torch.Tensor | None] = {}
        self.rows = torch.from_numpy(np.add.outer(offsets, np.arange(count)).ravel()).to(device)
        # Padded with a cell in use: a masked NaN from an unwritten one would still spread.
        table = np.empty((len(members), max(self._lengths)), np.int64)
        for row, cells in zip(table, histories, strict=True):
            row[: cells.size], row[cells.size :] = cells, cells[-1]
        cells = table.ravel()
        self._span = slice(cells[0], cells[-1] + 1) if (np.diff(cells) == 1).all() else None
        self._cells = torch.from_numpy(cells).to(device)

    def attend(
        self,
        queries: torch.Tensor,
        key_pool: torch.Tensor,
        value_pool: torch.Tensor,
        scale: float | None,
        window: int | None,
    ) -> torch.Tensor:
        size, count = len(self._lengths), self._count
        kv_heads = key_pool.shape[1]
        sharing = queries.shape[1] // kv_heads
        # Query heads that share a KV head become extra queries, so keys are never repeated.
        folded = queries.reshape(size, count, kv_heads, sharing, -1).permute(0, 2, 3, 1, 4)
        output: Any = scaled_dot_product_attention(
            folded.flatten(2, 3),
            self._read(key_pool),
            self._read(value_pool),
            attn_mask=self._mask(window, sharing, queries.dtype),
            scale=scale,
        )
        unfolded: torch.Tensor = output.unflatten(2, (sharing, count)).permute(0, 3, 1, 2, 4)
        return unfolded.reshape(size * count, kv_heads * sharing, -1)

    def _read(self, pool: torch.Tensor) -> torch.Tensor:
        cells = pool[self._span] if self._span else pool.index_select(0, self._cells)
        return cells.view(len(self._lengths), -1, *pool.shape[1:]).transpose(1, 2)

    def _mask(self, window: int | None, sharing: int, dtype: torch.dtype) -> torch.Tensor | None:
        if (window, sharing) not in self._masks:
            self._masks[window, sharing] = self._make_mask(window, sharing, dtype)
        return self._masks[window, sharing]

    def _make_mask(
        self, window: int | None, sharing: int, dtype: torch.dtype
    ) -> torch.Tensor | None:
        longest, device = max(self._lengths), self._device
        if self._count == 1 and min(self._lengths) == longest <= (window or longest):
            return None
        lengths = torch.tensor(self._lengths, device=device)[:, None, None, None]
        query_positions = lengths + torch.arange(-self._count, 0, device=device)[:, None]
        key_positions = torch.arange(longest, device=device)
        hidden = key_positions > query_positions
        if window:
            hidden |= key_positions <= query_positions - window
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return mask if self._count == 1 else mask.repeat(1, 1, sharing, 1)


def packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packed_batch: PackedBatch,
    packed_windows: Sequence[int | None],
    scaling: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """What transformers calls. It passes the `packed_` arguments down from `forward`."""
    if attention_mask is not None or others.get("s_aux") is not None:
        raise NotImplementedError("it has its own attention mask, or attention sinks")
    window = packed_windows[module.layer_idx] if packed_windows else None
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    output = packed_batch.attend(query, key, value, scaling, window)
    return output[None], None
