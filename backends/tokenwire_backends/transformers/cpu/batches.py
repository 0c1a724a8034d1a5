"""A batch in the form that the kernels read."""

from array import array
from itertools import chain

from tokenwire_backends.transformers.batch import ForwardBatch
from tokenwire_backends.transformers.cpu.compiler.arguments import Arguments
from tokenwire_backends.transformers.cpu.compiler.jit import batch_arguments
from tokenwire_backends.transformers.cpu.kernels.kv_formats import BLOCK, PARTITION
from tokenwire_backends.transformers.cpu.threads import thread_count

# One task takes this many tokens. With fewer, a prefill reads its history more often than needed.
_SPAN_TOKENS = 24
MAX_SPLIT_ROWS = 1024  # Each row needs memory for each split of its history.
_PADDING = array("i", [0]) * (PARTITION // BLOCK)  # Attention reads ahead.


def describe(batch: ForwardBatch, causal_without_window: bool = False) -> Arguments:
    spans, splits = batch.spans(_SPAN_TOKENS), -(-batch.longest // PARTITION)
    is_split = len(spans) < thread_count() and splits * batch.rows <= MAX_SPLIT_ROWS
    lora_rows = [(row, adapter) for adapter, rows in batch.lora_rows.items() for row in rows]
    return batch_arguments(
        rows=batch.rows,
        sequence_count=len(batch.sequences),
        sequences=array("q", chain(*batch.sequences)),
        span_count=len(spans),
        spans=array("q", chain(*spans)),
        splits=splits if is_split else 1,
        threads=thread_count(),
        block_tables=batch.block_tables + _PADDING,
        window_tables=batch.window_tables + _PADDING,
        draft_slots=batch.draft_slots,
        bidirectional=bool(batch.visible_ends),
        causal_without_window=causal_without_window,
        visible_ends=batch.visible_ends or _PADDING,
        lora_count=len(lora_rows),
        lora_rows=array("q", chain(*lora_rows)),
    )
