"""Paged attention on the compiled kernel, which reads the pool in place."""

from collections.abc import Sequence
from ctypes import c_float, c_int32

import torch

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.transformers.cpu import library as native
from tokenwire_backends.transformers.cpu.library import Library, Rows, Stage
from tokenwire_backends.transformers.cpu.memory import huge_zeros
from tokenwire_backends.transformers.kv_pool import (
    BLOCK_SIZE,
    AttentionInputs,
    KvPool,
    LayerPool,
    visible_ends,
)

# One task takes this many tokens. With fewer, a prefill reads its history more often than needed.
_SPAN_TOKENS = 24
_SMALLEST_HEAD = 16  # A head must fill the widest vector.


class NativeKvPool(KvPool):
    """A KV pool whose key blocks are [head, size, token] and value blocks [head, token, size]."""

    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        super().__init__(dtype if dtype == torch.float32 else torch.float16, torch.device("cpu"))
        self._library = library
        self._kernels = library.attention(str(self._dtype).removeprefix("torch."))

    def begin(self, segments: Sequence[Segment]) -> None:
        super().begin(segments)
        rows = range(sum(len(segment.token_ids) for segment in segments))
        self._batch = self.describe_batch(segments, rows)

    def describe_batch(
        self, segments: Sequence[Segment], row_of_token: Sequence[int]
    ) -> native.Batch:
        spans: list[int] = []
        block_tables: list[int] = []
        first_token = 0
        for segment in segments:
            count = len(segment.token_ids)
            table = segment.block_table[: -(-(segment.start + count) // BLOCK_SIZE)]
            # The kernel checks no address, and a fault there would end the process.
            if len(table) * BLOCK_SIZE < segment.start + count or max(table) >= self.blocks:
                raise ValueError("a block table does not cover its sequence within the pool")
            for offset in range(0, count, _SPAN_TOKENS):
                tokens = min(_SPAN_TOKENS, count - offset)
                spans += first_token + offset, tokens, segment.start + offset, len(block_tables)
            block_tables += table
            first_token += count
        logit_rows = sum(segment.logit_rows for segment in segments)
        lists = (spans, block_tables, row_of_token, visible_ends(segments))
        tables = ((c_int32 * len(ints))(*ints) if ints else None for ints in lists)
        return native.Batch(first_token, logit_rows, len(spans) // 4, *tables)

    def stages(self, layer: LayerPool, inputs: AttentionInputs, rows: list[Rows]) -> list[Stage]:
        """Return the stages that store one layer's KV and attend to it.

        `rows` are the queries, keys, values and output. `inputs` gives only their shapes.
        """
        sinks = None if inputs.sinks is None else inputs.sinks.tolist()
        arguments = native.Attention(
            *rows,
            *(tensor.data_ptr() for tensor in layer),
            (c_float * len(sinks))(*sinks) if sinks else None,
            inputs.queries.shape[1],
            *inputs.keys.shape[1:],
            inputs.values.shape[2],
            inputs.window or 0,
            inputs.chunk or 0,
            inputs.scale,
            inputs.soft_cap or 0,
        )
        return [Stage(self._kernels.store_kv, arguments), Stage(self._kernels.attend, arguments)]

    def _new_layer(self, kv_heads: int, key_size: int, value_size: int) -> LayerPool:
        if min(key_size, value_size) < _SMALLEST_HEAD:
            raise NotImplementedError(f"its attention heads are smaller than {_SMALLEST_HEAD}")
        return (
            huge_zeros(self.blocks, kv_heads, key_size, BLOCK_SIZE, dtype=self._dtype),
            huge_zeros(self.blocks, kv_heads, BLOCK_SIZE, value_size, dtype=self._dtype),
        )

    def _attend(self, layer: LayerPool, inputs: AttentionInputs) -> torch.Tensor:
        tensors = [tensor.float().contiguous() for tensor in inputs[:3]]
        output = tensors[0].new_empty(*inputs.queries.shape[:2], inputs.values.shape[2])
        stages = self.stages(layer, inputs, [Rows.of(tensor) for tensor in (*tensors, output)])
        batch = self._batch
        if self._is_causal(inputs):
            batch = native.Batch.from_buffer_copy(batch)
            batch.visible_ends = None
        native.Pipeline(self._library, stages).run(batch)
        return output.to(inputs.queries.dtype)
