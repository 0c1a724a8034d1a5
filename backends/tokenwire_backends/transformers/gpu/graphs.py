"""CUDA graphs for decode steps: one launch in place of hundreds.

A graph replays fixed kernels on fixed addresses. So a batch is padded to the next size that was
captured, and all that varies from step to step is written to one buffer that the kernels read.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.batch import ForwardBatch
from tokenwire_backends.transformers.cache import BLOCK_SIZE
from tokenwire_backends.transformers.gpu import attention, cuda
from tokenwire_backends.transformers.gpu.attention import DECODE_SPAN, SPAN_FIELDS, Spans

# Sizes start at 2, since the layers are compiled for any number of tokens but 1. Even sizes also
# keep each part of the buffer aligned, and Triton would compile again for one that is not.
_SIZES = (2, 4, 8, *range(16, 128, 16), *range(128, 513, 32))
_ROOM_FOR_DRAFTS = 64  # The largest graph holds at least this many tokens.


class DecodeGraphs:
    def __init__(
        self,
        forward: Callable[[dict[str, torch.Tensor]], torch.Tensor],
        operators: attention.TritonOperators,
        sizes: Sizes,
        vocab_size: int,
    ) -> None:
        """Capture a graph for each batch size.

        `forward` takes token ids and positions, and returns the logits of every token.

        Each pool must have its final size, and its last block must belong to no sequence.
        """
        self._forward, self._operators = forward, operators
        self._device = device = operators.device
        largest = max(2 * sizes.slots, _ROOM_FOR_DRAFTS)
        self.sizes = _SIZES[: bisect_left(_SIZES, largest) + 1]
        # A padding token is a real one in a block of its own, so no layer ever sees garbage.
        padding = Segment(0, 0, [0], 0, "", [operators.blocks.size - 1])
        padding.window_table = [operators.window_blocks.size - 1]
        self._padding = ForwardBatch([padding])
        table_entries = (sizes.slots + self.sizes[-1]) * (sizes.context_length // BLOCK_SIZE + 2)
        entries = self.sizes[-1] * (2 + SPAN_FIELDS) + table_entries
        self._inputs = torch.zeros(entries, dtype=torch.int32, device=device)
        self._window_tables = self._inputs.new_zeros(table_entries) if sizes.sliding else None
        self._logits = torch.empty(self.sizes[-1], vocab_size, device=device)
        recorder, self._replay = cuda.GraphRecorder(), {}
        # The largest goes first, so that the others fit in its memory.
        for size in reversed(self.sizes):
            self._fill(self._padding, size)
            self._replay[size] = recorder.capture(partial(self._step, size))

    def run(self, batch: ForwardBatch) -> torch.Tensor | None:
        """Return the rows of logits that the batch asks for, or `None` if no graph fits."""
        if batch.rows > self.sizes[-1] or not attention.is_decode(batch):
            return None
        size = self.sizes[bisect_left(self.sizes, batch.rows)]
        self._fill(batch, size)
        self._replay[size]()
        if len(batch.wanted) == batch.rows:
            return self._logits[: batch.rows]
        return self._logits[cuda.upload(array("q", batch.wanted), self._device)]

    def _fill(self, batch: ForwardBatch, size: int) -> None:
        """Write the buffer in the layout that `_step` reads."""
        spans, zeros = attention.span_fields(batch, DECODE_SPAN), [0] * (size - batch.rows)
        for row in range(batch.rows, size):
            spans.extend((row, 1, 0, len(batch.block_tables)))
        spans.extend([0] * (size * SPAN_FIELDS - len(spans)))
        columns = batch.columns["input_ids"] + zeros + batch.columns["position_ids"] + zeros
        values = array("i", columns) + spans + batch.block_tables + self._padding.block_tables
        self._write(self._inputs, values)
        if self._window_tables is not None:
            self._write(self._window_tables, batch.window_tables + self._padding.window_tables)

    def _write(self, buffer: torch.Tensor, values: "array[int]") -> None:
        buffer[: len(values)].copy_(cuda.staged(values, self._device), non_blocking=True)

    def _step(self, size: int) -> None:
        ends = [size, 2 * size, (2 + SPAN_FIELDS) * size]
        tokens, positions, spans, tables = self._inputs.tensor_split(ends)
        window_tables = tables if self._window_tables is None else self._window_tables
        self._operators.begin(self._padding, Spans(spans, tables, window_tables, DECODE_SPAN))
        inputs = {"input_ids": tokens.long()[None], "position_ids": positions.long()[None]}
        self._logits[:size] = self._forward(inputs)
