"""Paged attention, which reads the KV pool in place through each sequence's block table.

A history is cut into partitions at fixed positions. Each has a softmax of its own, and they are
folded together in order, so the result is the same whether one task takes them all or each has its
own. What is folded so far is a partial: the largest score, the sum of weights and weighted values.
"""

from typing import Any, NamedTuple

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.functions import exp, tanh
from tokenwire_backends.transformers.cpu.compiler.isa import PANEL, fma
from tokenwire_backends.transformers.cpu.compiler.tiles import Pointer, Rows
from tokenwire_backends.transformers.cpu.kernels.kv_formats import (
    BLOCK,
    GROUP,
    PARTITION,
    QUERY_STRIDE,
    SCORE_STRIDE,
    KvFormat,
)
from tokenwire_backends.transformers.cpu.kernels.launch import Batch, Span, ceil_div, jit, kernel
from tokenwire_backends.transformers.cpu.kernels.read_ahead import fetch, plan_blocks, take_steps

_PANEL_BLOCKS, _GROUP_BLOCKS = PANEL // BLOCK, GROUP // BLOCK
# A partial's values start here. Before them are the factors of its latest fold.
_BEST, _TOTAL, _OLD_FACTOR, _NEW_FACTOR, VALUES = 0, 1, 2, 3, 16
_NO_SCORE = -1e30  # Minus infinity would give NaN in a partial that has seen no key.
_MAX_HEIGHT = 6
# So few queries outrun the memory, and the plan's fetches alone then use less of its bandwidth. So
# their loops also fetch what they will read a few blocks later.
_MAX_HASTY_HEIGHT = 2


class Storing(NamedTuple):
    format: KvFormat
    keys: Rows  # A row is [KV head][size], as those of `values` are.
    values: Rows
    pool: Pointer  # This is [block][KV head][keys, then values].
    kv_heads: int
    key_size: int
    value_size: int
    key_elements: int
    value_elements: int
    window: int


@jit
def _table(layer: Any, batch: Batch, span: Span) -> Pointer:
    return (batch.window_tables if layer.window else batch.block_tables) + span.table


# A token may depend on the earlier ones of its block, so one task stores them all in order.
@kernel(lambda layer, batch: (batch.sequence_count, layer.kv_heads))
def store_kv(layer: Storing, batch: Batch, index: int, head: int, scratch: Pointer) -> None:
    format, span = layer.format, batch.sequences[index]
    table, size = _table(layer, batch, span), layer.key_elements + layer.value_elements
    for token in range(span.tokens):
        block, place = divmod(span.position + token, BLOCK)
        keys = layer.pool + (table[block] * layer.kv_heads + head) * size
        key = layer.keys[span.first_row + token] + head * layer.key_size
        format.store_key(key, layer.key_size, keys, place, scratch)
        value = layer.values[span.first_row + token] + head * layer.value_size
        format.store_value(value, layer.value_size, keys + layer.key_elements, place, scratch)


class Attention(NamedTuple):
    format: KvFormat
    queries: Rows  # A row is [head][size], as those of `output` are.
    output: Rows
    pool: Pointer  # A panel may be read past a head's end, so the pool is padded.
    partials: Pointer  # These are [KV head][split][row][query head of that KV head].
    sinks: Pointer  # Each head has one more score, whose value is zero.
    kv_heads: int
    sharing: int  # This many query heads share a KV head.
    key_size: int
    value_size: int
    key_elements: int
    value_elements: int
    partial_size: int
    window: int  # With 0, a token sees others at any distance.
    chunk: int  # Unless this is 0, a token sees only its own chunk of this many positions.
    scale: float
    soft_cap: float  # With 0, scores are not capped.


class _Task(NamedTuple):
    """Queries of one span and one KV head. They are in order of position."""

    size: int
    queries: Pointer
    limits: Pointer  # Each query sees from one position to before another.
    partials: Pointer
    scores: Pointer
    plan: Pointer  # The loops fetch the next partition by this.
    block_table: Pointer
    keys: Pointer  # These two are the head's own in block 0.
    values: Pointer
    block_size: int


class _Pass(NamedTuple):
    """A few of a task's queries, on the positions of a partition that any of them sees."""

    query: int
    start: int  # Scores are counted from here, which is the start of the group of `begin`.
    begin: int
    end: int


@jit
def _splits(layer: Attention, batch: Batch) -> int:
    """Split histories only if whole ones would leave the threads idle for a fifth of the time."""
    tasks = batch.span_count * layer.kv_heads
    return 1 if 5 * tasks > 4 * ceil_div(tasks, batch.threads) * batch.threads else batch.splits


@jit
def _partials(layer: Attention, batch: Batch, kv_head: int, split: int, row: int) -> Pointer:
    index = (kv_head * batch.splits + split) * batch.rows + row
    return layer.partials + index * layer.sharing * layer.partial_size


@jit
def _limits(layer: Attention, batch: Batch, span: Span, token: int) -> tuple[int, int]:
    """Return the first position that a token sees, and the one after its last."""
    position = span.position + token
    begin, end = 0, position + 1
    if batch.bidirectional and (layer.window or not batch.causal_without_window):
        end = batch.visible_ends[span.first_row + token]
    if layer.window:
        begin, end = max(0, position + 1 - layer.window), min(end, position + layer.window)
    if layer.chunk:
        begin = position // layer.chunk * layer.chunk
    return begin, end


@kernel(lambda layer, batch: (batch.span_count * _splits(layer, batch), layer.kv_heads))
def attend(layer: Attention, batch: Batch, index: int, head: int, scratch: Pointer) -> None:
    splits = _splits(layer, batch)
    span, split = batch.spans[index // splits], index % splits
    count, queries = span.tokens * layer.sharing, scratch + _MAX_HEIGHT * (SCORE_STRIDE + PANEL)
    limits = tl.cast(queries + count * QUERY_STRIDE, "int32")
    partials = _partials(layer, batch, head, split, span.first_row)
    for token in range(span.tokens):
        row, (begin, end) = span.first_row + token, _limits(layer, batch, span, token)
        for member in range(layer.sharing):
            query = token * layer.sharing + member
            source = layer.queries[row] + (head * layer.sharing + member) * layer.key_size
            target = queries + query * QUERY_STRIDE
            layer.format.prepare_query(source, layer.key_size, layer.scale, target)
            limits[2 * query], limits[2 * query + 1] = begin, end
            for first in range(0, layer.partial_size, BLOCK):
                tl.store(partials + (query * layer.partial_size + first), tl.full(1, BLOCK, 0.0))
            partials[query * layer.partial_size + _BEST] = _NO_SCORE
    size = layer.key_elements + layer.value_elements
    keys, plan = layer.pool + head * size, tl.cast(limits + 2 * count, "int64")
    memory = _table(layer, batch, span), keys, keys + layer.key_elements, layer.kv_heads * size
    task = _Task(count, queries, limits, partials, scratch, plan, *memory)
    first, stop = limits[0] // PARTITION, ceil_div(limits[2 * count - 1], PARTITION)
    if splits > 1:
        first, stop = max(first, split), min(stop, split + 1)
    for partition in range(first, stop):
        _plan_next(layer, batch, task, index // splits, head, partition)
        query = _attend_queries(layer, task, layer.format.height, partition, 0)
        if layer.format.height > 4:
            query = _attend_queries(layer, task, 4, partition, query)
        query = _attend_queries(layer, task, 3, partition, query)
        query = _attend_queries(layer, task, 2, partition, query)
        _attend_queries(layer, task, 1, partition, query)


@jit
def _plan_next(
    layer: Attention, batch: Batch, task: _Task, span: int, head: int, partition: int
) -> None:
    """Have the work on a partition fetch the one that this thread is likely to take after it."""
    format, table, end = layer.format, task.block_table, task.limits[2 * task.size - 1]
    length, begin = min(end - partition * PARTITION, PARTITION), (partition + 1) * PARTITION
    if begin >= end:
        later = batch.spans[(span + 1) % batch.span_count]
        head = (head + (span + 1) // batch.span_count) % layer.kv_heads
        table, (begin, end) = _table(layer, batch, later), _limits(layer, batch, later, 0)
    blocks = ceil_div(min(end, begin + PARTITION), BLOCK) - begin // BLOCK
    # Each pass takes a step for each panel that it reads, and each softmax one for each block.
    scoring = ceil_div(length, PANEL) * format.padded(layer.key_size) // format.depth
    adding = ceil_div(layer.value_size, PANEL) * ceil_div(length, format.depth)
    steps = ceil_div(task.size, format.height) * (scoring + adding)
    steps += task.size * ceil_div(length, GROUP) * _GROUP_BLOCKS
    size = layer.key_elements + layer.value_elements
    plan_blocks(
        task.plan, table + begin // BLOCK, blocks, task.block_size, head * size, size, steps
    )


@jit
def _attend_queries(layer: Attention, task: _Task, height: int, partition: int, query: int) -> int:
    """Fold a partition into `height` queries at a time, and return the first that is left."""
    while task.size - query >= height:
        begin = max(task.limits[2 * query], partition * PARTITION)
        end = min(task.limits[2 * (query + height) - 1], (partition + 1) * PARTITION)
        if begin < end:
            own = _Pass(query, begin // GROUP * GROUP, begin, end)
            _score(layer, task, height, own)
            for row in range(height):
                _softmax(layer, task, own, row)
            _add_values(layer, task, height, own)
        query += height
    return query


@jit
def _score(layer: Attention, task: _Task, height: int, own: _Pass) -> None:
    format, queries = layer.format, task.queries + own.query * QUERY_STRIDE
    steps = format.padded(layer.key_size) // format.depth
    for position in range(own.begin // PANEL * PANEL, own.end, PANEL):
        table = task.block_table + position // BLOCK
        blocks = tl.offsets(table, _PANEL_BLOCKS, task.block_size)
        later = tl.offsets(table + _PANEL_BLOCKS, _PANEL_BLOCKS, task.block_size)
        sums, (done, pace) = format.start_scores(queries, height), take_steps(task.plan, steps)
        for step in range(steps):
            keys = task.keys + (format.key_header + step * BLOCK)
            fetch(layer.pool, task.plan, done + step * pace)
            if height <= _MAX_HASTY_HEIGHT:
                tl.prefetch_each(keys, later, BLOCK)
            sums = format.add_keys(sums, tl.gather(keys, blocks, BLOCK), queries + step)
        scores = format.finish_scores(sums, task.keys, blocks, layer.key_size, queries)
        tl.store_rows(task.scores + (position - own.start), scores, SCORE_STRIDE)


@jit
def _softmax(layer: Attention, task: _Task, own: _Pass, row: int) -> None:
    """Turn the scores within a query's limits into weights, and the others into zeros."""
    scores, query = task.scores + row * SCORE_STRIDE, own.query + row
    low, high = task.limits[2 * query] - own.start, task.limits[2 * query + 1] - own.start
    length = ceil_div(own.end - own.start, GROUP) * GROUP
    if layer.soft_cap or low > 0 or high < length:
        for first in range(0, length, BLOCK):
            some, places = tl.load(scores + first, BLOCK), tl.arange(BLOCK) + first
            if layer.soft_cap:
                some = tanh(some / layer.soft_cap) * layer.soft_cap
            tl.store(scores + first, tl.where((places >= low) & (places < high), some, _NO_SCORE))
    best, totals = tl.full(1, GROUP, _NO_SCORE), tl.full(1, BLOCK, 0.0)
    for first in range(0, length, GROUP):
        best = tl.maximum(best, tl.load(scores + first, GROUP))
    largest = tl.reduce(best, tl.maximum)
    done, pace = take_steps(task.plan, length // BLOCK)
    for first in range(0, length, BLOCK):
        fetch(layer.pool, task.plan, done + first // BLOCK * pace)
        some = tl.load(scores + first, BLOCK)
        weights = tl.where(some <= _NO_SCORE, 0.0, exp(some - largest))
        tl.store(scores + first, weights)
        totals += weights
    for first in range(0, length, GROUP):
        table = task.block_table + (own.start + first) // BLOCK
        blocks = tl.offsets(table, _GROUP_BLOCKS, task.block_size)
        layer.format.prepare_weights(scores + first, task.values, blocks)
    _fold(task.partials + query * layer.partial_size, largest, tl.reduce(totals, tl.add))


@jit
def _add_values(layer: Attention, task: _Task, height: int, own: _Pass) -> None:
    format, stride = layer.format, layer.partial_size
    size, partials = format.padded(layer.value_size), task.partials + own.query * stride
    totals, steps = task.scores + _MAX_HEIGHT * SCORE_STRIDE, BLOCK // format.depth
    for first in range(0, size, PANEL):
        values = task.values + (format.value_header + first)
        tl.store_rows(totals, tl.full(height, PANEL, 0.0), PANEL)
        for group in range(own.start, own.end, GROUP):
            begin, end = max(own.begin, group), min(own.end, group + GROUP)
            weights, sums = task.scores + (group - own.start), format.start_values(height)
            for block in range(begin // BLOCK, ceil_div(end, BLOCK)):
                source = values + task.block_table[block] * task.block_size
                later = task.block_table[block + _GROUP_BLOCKS] * task.block_size
                column = weights + (block - group // BLOCK) * steps
                # What lies outside the range may never have been written, and a NaN would spread.
                seen, unseen = max(begin - block * BLOCK, 0), min(end - block * BLOCK, BLOCK)
                low, high = seen // format.depth, ceil_div(unseen, format.depth)
                done, pace = take_steps(task.plan, high - low)
                for step in range(low, high):
                    fetch(layer.pool, task.plan, done + (step - low) * pace)
                    if height <= _MAX_HASTY_HEIGHT:
                        tl.prefetch_each(values + step * size, later, PANEL)
                    row = tl.load(source + step * size, PANEL)
                    sums = format.add_values(sums, row, column + step)
            before = tl.load_rows(totals, height, PANEL, PANEL)
            tl.store_rows(totals, format.finish_values(sums, weights, before), PANEL)
        old = tl.load_rows(partials + (VALUES + first), height, PANEL, stride)
        old *= tl.load_rows(partials + _OLD_FACTOR, height, 1, stride)
        factors = tl.load_rows(partials + _NEW_FACTOR, height, 1, stride)
        new = tl.load_rows(totals, height, PANEL, PANEL)
        tl.store_rows(partials + (VALUES + first), fma(new, factors, old), stride)


@jit
def _fold(partial: Pointer, best: float, total: float) -> None:
    """Fold in a softmax, and leave the factors with which its values must follow."""
    larger = tl.maximum(partial[_BEST], best)
    partial[_OLD_FACTOR], partial[_NEW_FACTOR] = exp(partial[_BEST] - larger), exp(best - larger)
    partial[_BEST] = larger
    partial[_TOTAL] = fma(total, partial[_NEW_FACTOR], partial[_TOTAL] * partial[_OLD_FACTOR])


@kernel(lambda layer, batch: (batch.rows, layer.kv_heads))
def merge(layer: Attention, batch: Batch, row: int, kv_head: int, _: Pointer) -> None:
    """Fold the splits of each query into its first, and then its sink."""
    for index in range(layer.sharing):
        partial = _partials(layer, batch, kv_head, 0, row) + index * layer.partial_size
        for split in range(1, _splits(layer, batch)):
            other = _partials(layer, batch, kv_head, split, row) + index * layer.partial_size
            _fold(partial, other[_BEST], other[_TOTAL])
            for first in range(VALUES, layer.partial_size, BLOCK):
                old = tl.load(partial + first, BLOCK) * partial[_OLD_FACTOR]
                new = tl.load(other + first, BLOCK)
                tl.store(partial + first, fma(new, partial[_NEW_FACTOR], old))
        layer.format.restore(partial + VALUES, layer.value_size)
        head = kv_head * layer.sharing + index
        factor = 1 / (partial[_TOTAL] + exp(layer.sinks[head] - partial[_BEST]))
        output = layer.output[row] + head * layer.value_size
        for first in range(0, layer.value_size, BLOCK):
            values = tl.load(partial + (VALUES + first), BLOCK) * factor
            tl.store(output + first, values, layer.value_size - first)
