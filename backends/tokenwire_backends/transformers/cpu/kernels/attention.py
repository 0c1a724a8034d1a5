"""Paged attention, which reads the KV pool in place through each sequence's block table.

A history is cut into partitions at fixed positions. Each has a softmax of its own, and they are
folded together in order, so the result is the same whether one task takes them all or each has its
own. What is folded so far is a partial: the largest score, the sum of weights and weighted values.
"""

from typing import NamedTuple

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.functions import exp, tanh
from tokenwire_backends.transformers.cpu.compiler.isa import PANEL, add_outer, fma
from tokenwire_backends.transformers.cpu.compiler.tiles import Pointer, Rows
from tokenwire_backends.transformers.cpu.kernels.launch import Batch, ceil_div, jit, kernel

BLOCK, PARTITION = 16, 256
BLOCKS_PER_PANEL = PANEL // BLOCK
# A partial's values start here. Before them are the factors of its latest fold.
_BEST, _TOTAL, _OLD_FACTOR, _NEW_FACTOR, VALUES = 0, 1, 2, 3, 16
_NO_SCORE = -1e30  # Minus infinity would give NaN in a partial that has seen no key.
_SCORES = PARTITION + PANEL


class Storing(NamedTuple):
    keys: Rows  # A row is [KV head][size], as those of `values` are.
    values: Rows
    key_pool: Pointer  # Keys are [block][KV head][size][token], so a vector holds several tokens.
    value_pool: Pointer  # Values are [block][KV head][token][size].
    kv_heads: int
    key_size: int
    value_size: int
    window: int


@kernel(lambda layer, batch: (batch.span_count, layer.kv_heads))
def store_kv(layer: Storing, batch: Batch, index: int, head: int, _: Pointer) -> None:
    span, tables = batch.spans[index], batch.window_tables if layer.window else batch.block_tables
    for token in range(span.tokens):
        block, place = divmod(span.position + token, BLOCK)
        start = (tables[span.table + block] * layer.kv_heads + head) * BLOCK
        key = layer.keys[span.first_row + token] + head * layer.key_size
        for feature in range(layer.key_size):
            layer.key_pool[start * layer.key_size + feature * BLOCK + place] = key[feature]
        value = layer.values[span.first_row + token] + head * layer.value_size
        target = layer.value_pool + (start + place) * layer.value_size
        for first in range(0, layer.value_size, BLOCK):
            left = layer.value_size - first
            tl.store(target + first, tl.load(value + first, BLOCK, left), left)


class Attention(NamedTuple):
    queries: Rows  # A row is [head][size], as those of `output` are.
    output: Rows
    key_pool: Pointer
    value_pool: Pointer  # A panel may be read past a head's end, so the pool is padded.
    partials: Pointer  # These are [KV head][split][row][query head of that KV head].
    sinks: Pointer  # Each head has one more score, whose value is zero.
    kv_heads: int
    sharing: int  # This many query heads share a KV head.
    key_size: int
    value_size: int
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
    block_table: Pointer
    head: int


@jit
def _partials(layer: Attention, batch: Batch, kv_head: int, split: int, row: int) -> Pointer:
    index = (kv_head * batch.splits + split) * batch.rows + row
    return layer.partials + index * layer.sharing * layer.partial_size


@kernel(lambda layer, batch: (batch.span_count * batch.splits, layer.kv_heads))
def attend(layer: Attention, batch: Batch, index: int, head: int, scratch: Pointer) -> None:
    span, split = batch.spans[index // batch.splits], index % batch.splits
    count, queries = span.tokens * layer.sharing, scratch + 6 * _SCORES
    limits = tl.cast(queries + count * layer.key_size, "int32")
    partials = _partials(layer, batch, head, split, span.first_row)
    for token in range(span.tokens):
        row, position = span.first_row + token, span.position + token
        begin, end = 0, position + 1
        if batch.bidirectional and (layer.window or not batch.causal_without_window):
            end = batch.visible_ends[row]
        if layer.window:
            begin, end = max(0, position + 1 - layer.window), min(end, position + layer.window)
        if layer.chunk:
            begin = position // layer.chunk * layer.chunk
        size = layer.sharing * layer.key_size
        tl.copy(queries + token * size, layer.queries[row] + head * size, size)
        for query in range(token * layer.sharing, (token + 1) * layer.sharing):
            limits[2 * query], limits[2 * query + 1] = begin, end
            for first in range(0, layer.partial_size, BLOCK):
                tl.store(partials + (query * layer.partial_size + first), tl.full(1, BLOCK, 0.0))
            partials[query * layer.partial_size + _BEST] = _NO_SCORE
    tables = batch.window_tables if layer.window else batch.block_tables
    task = _Task(count, queries, limits, partials, scratch, tables + span.table, head)
    first, stop = limits[0] // PARTITION, ceil_div(limits[2 * count - 1], PARTITION)
    if batch.splits > 1:
        first, stop = split, split + 1
    for partition in range(first, stop):
        query = _attend_queries(layer, task, 6, partition, 0)
        query = _attend_queries(layer, task, 4, partition, query)
        query = _attend_queries(layer, task, 3, partition, query)
        query = _attend_queries(layer, task, 2, partition, query)
        _attend_queries(layer, task, 1, partition, query)


@jit
def _attend_queries(layer: Attention, task: _Task, height: int, partition: int, query: int) -> int:
    """Fold a partition into `height` queries at a time, and return the first that is left."""
    while task.size - query >= height:
        begin = max(task.limits[2 * query], partition * PARTITION)
        end = min(task.limits[2 * (query + height) - 1], (partition + 1) * PARTITION)
        if begin < end:
            start, partials = begin // BLOCK * BLOCK, task.partials + query * layer.partial_size
            _score(layer, task, height, task.queries + query * layer.key_size, start, end)
            for row in range(height):
                limits = task.limits + 2 * (query + row)
                partial = partials + row * layer.partial_size
                _softmax(layer, task.scores + row * _SCORES, start, end, limits, partial)
            _add_values(layer, task, height, partials, begin, end)
        query += height
    return query


@jit
def _score(
    layer: Attention, task: _Task, height: int, queries: Pointer, start: int, end: int
) -> None:
    keys = layer.key_pool + task.head * BLOCK * layer.key_size
    block_size = layer.kv_heads * BLOCK * layer.key_size
    for position in range(start, end, PANEL):
        table = task.block_table + position // BLOCK
        blocks = tl.offsets(table, BLOCKS_PER_PANEL, block_size)
        later = tl.offsets(table + BLOCKS_PER_PANEL, BLOCKS_PER_PANEL, block_size)
        sums = tl.full(height, PANEL, 0.0)
        for feature in range(layer.key_size):
            tl.prefetch_each(keys + feature * BLOCK, later)
            row = tl.gather(keys + feature * BLOCK, blocks, BLOCK)
            sums = add_outer(sums, queries + feature, layer.key_size, row)
        tl.store_rows(task.scores + (position - start), sums, _SCORES)


@jit
def _softmax(
    layer: Attention, scores: Pointer, start: int, end: int, limits: Pointer, partial: Pointer
) -> None:
    """Turn the scores within a query's limits into weights, and the others into zeros."""
    best, totals = tl.full(1, BLOCK, _NO_SCORE), tl.full(1, BLOCK, 0.0)
    low, high = limits[0] - start, min(limits[1], end) - start
    for first in range(0, end - start, BLOCK):
        scaled, places = tl.load(scores + first, BLOCK) * layer.scale, tl.arange(BLOCK) + first
        if layer.soft_cap:
            scaled = tanh(scaled / layer.soft_cap) * layer.soft_cap
        scaled = tl.where((places >= low) & (places < high), scaled, _NO_SCORE)
        tl.store(scores + first, scaled)
        best = tl.maximum(best, scaled)
    largest = tl.reduce(best, tl.maximum)
    for first in range(0, end - start, BLOCK):
        scaled = tl.load(scores + first, BLOCK)
        weights = tl.where(scaled <= _NO_SCORE, 0.0, exp(scaled - largest))
        tl.store(scores + first, weights)
        totals += weights
    _fold(partial, largest, tl.reduce(totals, tl.add))


@jit
def _add_values(
    layer: Attention, task: _Task, height: int, partials: Pointer, begin: int, end: int
) -> None:
    size, stride = layer.value_size, layer.partial_size
    block_size = layer.kv_heads * BLOCK * size
    for first in range(0, size, PANEL):
        values = layer.value_pool + (task.head * BLOCK * size + first)
        sums = tl.full(height, PANEL, 0.0)
        for block in range(begin // BLOCK, ceil_div(end, BLOCK)):
            source = values + task.block_table[block] * block_size
            ahead = values + task.block_table[block + 2] * block_size
            weights = task.scores + (block - begin // BLOCK) * BLOCK
            # What lies outside the range may never have been written, and a NaN would spread.
            for token in range(max(begin - block * BLOCK, 0), min(end - block * BLOCK, BLOCK)):
                tl.prefetch(ahead + token * size, PANEL)
                row = tl.load(source + token * size, PANEL)
                sums = add_outer(sums, weights + token, _SCORES, row)
        old = tl.load_rows(partials + (VALUES + first), height, PANEL, stride)
        old *= tl.load_rows(partials + _OLD_FACTOR, height, 1, stride)
        factors = tl.load_rows(partials + _NEW_FACTOR, height, 1, stride)
        tl.store_rows(partials + (VALUES + first), fma(sums, factors, old), stride)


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
        for split in range(1, batch.splits):
            other = _partials(layer, batch, kv_head, split, row) + index * layer.partial_size
            _fold(partial, other[_BEST], other[_TOTAL])
            for first in range(VALUES, layer.partial_size, BLOCK):
                old = tl.load(partial + first, BLOCK) * partial[_OLD_FACTOR]
                new = tl.load(other + first, BLOCK)
                tl.store(partial + first, fma(new, partial[_NEW_FACTOR], old))
        head = kv_head * layer.sharing + index
        factor = 1 / (partial[_TOTAL] + exp(layer.sinks[head] - partial[_BEST]))
        output = layer.output[row] + head * layer.value_size
        for first in range(0, layer.value_size, BLOCK):
            values = tl.load(partial + (VALUES + first), BLOCK) * factor
            tl.store(output + first, values, layer.value_size - first)
