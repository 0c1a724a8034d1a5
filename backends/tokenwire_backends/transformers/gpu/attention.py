"""Paged attention on the Triton kernels, which read the pool in place."""

from array import array
from typing import Any, NamedTuple

import torch

from tokenwire_backends.transformers.attention import AttentionInputs
from tokenwire_backends.transformers.batch import ForwardBatch
from tokenwire_backends.transformers.gpu.cuda import multiprocessors, upload
from tokenwire_backends.transformers.ops import Operators

SPAN_FIELDS = 4
# Each program of the kernel reads the whole history for one span, so a prefill needs long spans.
DECODE_SPAN, PREFILL_SPAN = 4, 64
# A decode has too few spans to fill the GPU, so histories are split until each multiprocessor has
# this many programs. Even a large batch splits them, since its longest would finish alone.
_PROGRAMS_PER_MULTIPROCESSOR, _LEAST_SPLITS = 4, 2
_TILE_BYTES = 16 * 2**10  # A few tiles must fit in the shared memory of any GPU.
_LEAST_TILE, _LARGEST_TILE = 16, 64


class Spans(NamedTuple):
    """A batch as the kernels read it. A span of no tokens is skipped."""

    fields: torch.Tensor
    block_tables: torch.Tensor
    window_tables: torch.Tensor
    most_tokens: int
    visible_ends: torch.Tensor | None = None

    def tables(self, inputs: AttentionInputs) -> torch.Tensor:
        return self.window_tables if inputs.window else self.block_tables


def is_decode(batch: ForwardBatch) -> bool:
    """Return whether a batch runs as a decode.

    Draft tokens, forced tokens and the end of a prompt are few enough to count as one.
    """
    return all(span.tokens <= PREFILL_SPAN for span in batch.sequences)


def span_fields(batch: ForwardBatch, most_tokens: int) -> "array[int]":
    return array("i", [field for span in batch.spans(most_tokens) for field in span[:SPAN_FIELDS]])


class TritonOperators(Operators):
    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        # Triton comes with torch for CUDA on Linux. Without it, only this path is lost.
        from tokenwire_backends.transformers.gpu import kernels

        super().__init__(dtype, device)
        self._kernels: Any = kernels
        self._programs = multiprocessors(device) * _PROGRAMS_PER_MULTIPROCESSOR

    def begin(self, batch: ForwardBatch, spans: Spans | None = None) -> None:
        """A CUDA graph gives its own `spans`, in a buffer that outlasts the batch."""
        super().begin(batch)
        if spans is None:
            most_tokens = DECODE_SPAN if is_decode(batch) else PREFILL_SPAN
            fields, tables = (
                upload(each, self.device)
                for each in (span_fields(batch, most_tokens), batch.block_tables)
            )
            ends = upload(batch.visible_ends, self.device) if batch.visible_ends else None
            has_own = batch.window_tables is not batch.block_tables
            window_tables = upload(batch.window_tables, self.device) if has_own else tables
            spans = Spans(fields, tables, window_tables, most_tokens, ends)
        self._spans = spans

    def _attend(self, owner: int, stores: bool, inputs: AttentionInputs) -> torch.Tensor:
        (queries, keys, values, *_), layer = inputs, self._kv(owner, inputs)
        if queries.device != layer[0].device:
            raise NotImplementedError("its layers are on several devices")
        (tokens, heads, key_size), (_, kv_heads, value_size) = queries.shape, values.shape
        kernels, spans, group = self._kernels, self._spans, heads // kv_heads
        grid = (len(spans.fields) // SPAN_FIELDS, kv_heads)
        cache = (*layer, spans.fields, spans.tables(inputs))
        value_shape = {"VALUE_SIZE": value_size, "PADDED_VALUE": _padded(value_size)}
        shape = {"KV_HEADS": kv_heads, "KEY_SIZE": key_size, "PADDED_KEY": _padded(key_size)}
        shape |= value_shape
        kernels.store_kv[grid](
            *_strided(keys), *_strided(values), *cache, spans.most_tokens, **shape
        )

        output = partial = queries.new_empty(tokens, heads, value_size)
        row_bytes = _padded(max(key_size, value_size)) * self.kv_dtype.itemsize
        key_tile = query_tile = min(max(_TILE_BYTES // row_bytes, _LEAST_TILE), _LARGEST_TILE)
        if self.kv_dtype == torch.float32:  # Its products use registers, not tensor cores.
            query_tile = _LEAST_TILE
        splits, log_totals = 1, None
        if spans.most_tokens == DECODE_SPAN:
            splits = self._programs // (grid[0] * kv_heads)
            splits = min(max(splits, _LEAST_SPLITS), kernels.MOST_SPLITS.value)
            partial = queries.new_empty(tokens, heads, splits, value_size, dtype=torch.float32)
            log_totals, query_tile = partial.new_empty(tokens, heads, splits), _LEAST_TILE
        query_tiles = -(-spans.most_tokens * group // query_tile)
        kernels.attend[*grid, query_tiles * splits](
            *(*_strided(queries), partial, log_totals, inputs.sinks, inputs.scale, splits, *cache),
            None if self._is_causal(inputs) else spans.visible_ends,
            WINDOW=inputs.window or 0,
            CHUNK=inputs.chunk or 0,
            SOFT_CAP=float(inputs.soft_cap or 0),
            GROUP=group,
            QUERY_TILE=query_tile,
            KEY_TILE=key_tile,
            **shape,
        )
        if log_totals is not None:
            merge = kernels.merge_splits[tokens * heads,]
            merge(partial, log_totals, output, splits, **value_shape)
        return output


def _strided(tensor: torch.Tensor) -> tuple[torch.Tensor, int, int]:
    tensor = tensor if tensor.stride(2) == 1 else tensor.contiguous()
    return tensor, tensor.stride(0), tensor.stride(1)


def _padded(size: int) -> int:
    """Round `size` up to a valid tile side, which is a power of two."""
    return max(1 << (size - 1).bit_length(), _LEAST_TILE)
