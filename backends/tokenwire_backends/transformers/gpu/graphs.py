"""CUDA graphs for decode steps: one launch in place of hundreds.

A graph replays fixed kernels on fixed addresses. So a batch is padded to the next size that was
captured, and all that varies from step to step is written to one buffer that the kernels read.
"""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

import torch

from tokenwire_backends.runtime.runner import Segment
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.transformers.gpu import cuda
from tokenwire_backends.transformers.gpu.attention import (
    DECODE_SPAN,
    SPAN_FIELDS,
    Spans,
    TritonKvPool,
    is_decode,
)
from tokenwire_backends.transformers.kv_pool import BLOCK_SIZE
from tokenwire_backends.transformers.packed import pack

# Sizes start at 2, since the layers are compiled for any number of tokens but 1. Even sizes also
# keep each part of the buffer aligned, and Triton would compile again for one that is not.
_SIZES = (2, 4, 8, *range(16, 128, 16), *range(128, 513, 32))
_ROOM_FOR_DRAFTS = 64  # The largest graph holds at least this many tokens.


class DecodeGraphs:
    def __init__(
        self,
        forward: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        pool: TritonKvPool,
        sizes: Sizes,
        vocab_size: int,
        device: torch.device,
    ) -> None:
        """Capture a graph for each batch size.

        `forward` takes token ids and positions, and returns the logits of every token.

        The pool must have its final size, and its last block must belong to no sequence.
        """
        self._forward, self._pool, self._device = forward, pool, device
        largest = max(2 * sizes.slots, _ROOM_FOR_DRAFTS)
        self.sizes = _SIZES[: bisect_left(_SIZES, largest) + 1]
        # A padding token is a real one in a block of its own, so no layer ever sees garbage.
        self._padding = Segment(0, 0, [0], 0, block_table=array("i", [pool.blocks - 1]))
        table_entries = (sizes.slots + self.sizes[-1]) * (sizes.context_length // BLOCK_SIZE + 2)
        entries = self.sizes[-1] * (2 + SPAN_FIELDS) + table_entries
        self._inputs = torch.zeros(entries, dtype=torch.int32, device=device)
        self._logits = torch.empty(self.sizes[-1], vocab_size, device=device)
        recorder, self._replay = cuda.GraphRecorder(), {}
        # The largest goes first, so that the others fit in its memory.
        for size in reversed(self.sizes):
            self._fill([], size)
            self._replay[size] = recorder.capture(partial(self._step, size))

    def run(self, segments: Sequence[Segment]) -> torch.Tensor | None:
        """Return the rows of logits that the segments ask for, or `None` if no graph fits."""
        tokens = sum(len(segment.token_ids) for segment in segments)
        if tokens > self.sizes[-1] or not is_decode(segments):
            return None
        size = self.sizes[bisect_left(self.sizes, tokens)]
        wanted = self._fill(segments, size)
        self._replay[size]()
        if len(wanted) == tokens:
            return self._logits[:tokens]
        return self._logits[cuda.upload(array("q", wanted), self._device)]

    def _fill(self, segments: Sequence[Segment], size: int) -> list[int]:
        """Write the buffer in the layout that `_step` reads. Return the rows that need logits."""
        missing = size - sum(len(segment.token_ids) for segment in segments)
        padded = [*segments, *[self._padding] * missing]
        tokens, positions, wanted = pack(padded)
        spans, tables = self._pool.cut(padded, DECODE_SPAN)
        no_spans = array("i", [0]) * (size * SPAN_FIELDS - len(spans))
        values = array("i", tokens + positions) + spans + no_spans + tables
        self._inputs[: len(values)].copy_(cuda.staged(values, self._device), non_blocking=True)
        return wanted

    def _step(self, size: int) -> None:
        ends = [size, 2 * size, (2 + SPAN_FIELDS) * size]
        tokens, positions, spans, tables = self._inputs.tensor_split(ends)
        self._pool.begin_spans(Spans(spans, tables, DECODE_SPAN))
        self._logits[:size] = self._forward(tokens.long(), positions.long())
