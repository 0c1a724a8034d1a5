"""Paged attention in Triton. With `TRITON_INTERPRET=1`, the same code runs on a CPU.

A batch is cut into spans of at most `SPAN` consecutive tokens of one sequence. A span is four
integers: its first row in the packed batch, its number of tokens, its first position, and where its
sequence's block table starts. A pool is [block, token, KV head, size].
"""

import triton
import triton.language as tl

from tokenwire_backends.transformers import cache

BLOCK_SIZE = tl.constexpr(cache.BLOCK_SIZE)
MOST_SPLITS = tl.constexpr(32)
# It stands for minus infinity, which would give NaN in a row that has seen no key yet.
_NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _read_span(spans: tl.tensor) -> tuple[tl.tensor, ...]:
    span = spans + tl.program_id(0) * 4
    return tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)


@triton.jit
def _pool_rows(
    block_table: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
) -> tl.tensor:
    """Find the positions in a pool that is viewed as [row, size]. A pool can exceed 32 bits."""
    blocks = tl.load(block_table + positions // BLOCK_SIZE, mask, other=0).to(tl.int64)
    return (blocks * BLOCK_SIZE + positions % BLOCK_SIZE) * KV_HEADS + kv_head


@triton.jit
def _load_rows(
    base: tl.tensor, offsets: tl.tensor, mask: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(base + offsets[:, None] + columns, mask[:, None] & (columns < SIZE), other=0.0)


@triton.jit
def _store_rows(
    base: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    values: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)[None, :]
    tl.store(base + rows[:, None] * SIZE + columns, values, mask[:, None] & (columns < SIZE))


@triton.jit
def store_kv(
    keys: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    values: tl.tensor,
    value_token_stride: tl.tensor,
    value_head_stride: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    spans: tl.tensor,
    block_tables: tl.tensor,
    SPAN: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
) -> None:
    """Write the batch's keys and values to the pools. The grid is (span, KV head)."""
    first_row, count, start, table = _read_span(spans)
    kv_head = tl.program_id(1)
    tokens = tl.arange(0, SPAN)
    rows, live = first_row + tokens, tokens < count
    targets = _pool_rows(block_tables + table, start + tokens, live, kv_head, KV_HEADS)

    key_offsets = rows * key_token_stride + kv_head * key_head_stride
    key = _load_rows(keys, key_offsets, live, KEY_SIZE, PADDED_KEY)
    _store_rows(key_pool, targets, live, key, KEY_SIZE, PADDED_KEY)
    value_offsets = rows * value_token_stride + kv_head * value_head_stride
    value = _load_rows(values, value_offsets, live, VALUE_SIZE, PADDED_VALUE)
    _store_rows(value_pool, targets, live, value, VALUE_SIZE, PADDED_VALUE)


@triton.jit(do_not_specialize=["splits"])
def attend(
    queries: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    output: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    splits: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    spans: tl.tensor,
    block_tables: tl.tensor,
    visible_ends: tl.tensor,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    GROUP: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
) -> None:
    """FlashAttention over the pools. The grid is (span, KV head, query tile * split).

    The `GROUP` heads that share a KV head are rows of one tile, so each key is read once for all.
    Each split takes a share of the history. `output` is [token, head, split, size], and
    `log_totals`, for `merge_splits`, is [token, head, split]. It and `sinks` may be None.
    Each row attends to the positions before its entry in `visible_ends`, or is causal with None.
    """
    first_row, count, start, table = _read_span(spans)
    kv_head = tl.program_id(1)
    tile, split = tl.program_id(2) // splits, tl.program_id(2) % splits
    if tile * QUERY_TILE >= count * GROUP:
        return

    pairs = tile * QUERY_TILE + tl.arange(0, QUERY_TILE)
    tokens, heads = pairs // GROUP, kv_head * GROUP + pairs % GROUP
    rows, positions, live = first_row + tokens, start + tokens, tokens < count
    query_offsets = rows * query_token_stride + heads * query_head_stride
    query = _load_rows(queries, query_offsets, live, KEY_SIZE, PADDED_KEY)
    query = query.to(key_pool.dtype.element_ty)

    # These are the positions that some row of the tile can see.
    oldest = 0
    if WINDOW > 0:
        oldest = tl.maximum(start + tile * QUERY_TILE // GROUP - WINDOW + 1, 0)
    if CHUNK > 0:
        oldest = (start + tile * QUERY_TILE // GROUP) // CHUNK * CHUNK
    end = start + tl.minimum(tl.cdiv((tile + 1) * QUERY_TILE, GROUP), count)
    ends = positions + 1
    if visible_ends is not None:
        ends = tl.load(visible_ends + rows, live, other=0)
        if WINDOW > 0:
            ends = tl.minimum(ends, positions + WINDOW)
        end = tl.max(ends, 0)
    share = tl.cdiv(end - oldest, splits * KEY_TILE) * KEY_TILE
    first = oldest + split * share
    stop = tl.minimum(first + share, end)

    best = tl.full([QUERY_TILE], _NO_SCORE, tl.float32)
    total = tl.zeros([QUERY_TILE], tl.float32)
    weighted = tl.zeros([QUERY_TILE, PADDED_VALUE], tl.float32)
    if sinks is not None:
        # A sink is one more score, whose value is zero. Only one split may count it.
        best = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32), best)
        total = tl.where(split == 0, total + 1, total)

    for offset in range(first, stop, KEY_TILE):
        history = offset + tl.arange(0, KEY_TILE)
        written = history < stop
        sources = _pool_rows(block_tables + table, history, written, kv_head, KV_HEADS)
        key = _load_rows(key_pool, sources * KEY_SIZE, written, KEY_SIZE, PADDED_KEY)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFT_CAP > 0:
            # This is tanh, which the interpreter lacks, in a form that cannot overflow.
            decay = tl.exp(tl.abs(scores) * (-2 / SOFT_CAP))
            scores = tl.where(scores < 0, -SOFT_CAP, SOFT_CAP) * (1 - decay) / (1 + decay)
        age = positions[:, None] - history[None, :]
        visible = written[None, :] & (history[None, :] < ends[:, None])
        if WINDOW > 0:
            visible = visible & (age < WINDOW)
        if CHUNK > 0:
            visible = visible & (age <= positions[:, None] % CHUNK)
        scores = tl.where(visible, scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        best, total = new_best, total * shrink + tl.sum(weights, 1)
        value = _load_rows(value_pool, sources * VALUE_SIZE, written, VALUE_SIZE, PADDED_VALUE)
        weighted = tl.dot(
            weights.to(value.dtype), value, weighted * shrink[:, None], input_precision="ieee"
        )

    total = tl.maximum(total, 1.0)  # It is less only if the row saw no key in this split.
    targets = (rows * (KV_HEADS * GROUP) + heads) * splits + split
    _store_rows(output, targets, live, weighted / total[:, None], VALUE_SIZE, PADDED_VALUE)
    if log_totals is not None:
        tl.store(log_totals + targets, best + tl.log(total), live)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    partial: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
) -> None:
    """Weigh each split's output by its share of the softmax. The grid is (token * head)."""
    row = tl.program_id(0)
    live = tl.arange(0, MOST_SPLITS) < splits
    sources = row * splits + tl.arange(0, MOST_SPLITS)
    logs = tl.load(log_totals + sources, live, other=_NO_SCORE)
    weights = tl.exp(logs - tl.max(logs, 0))
    parts = _load_rows(partial, sources * VALUE_SIZE, live, VALUE_SIZE, PADDED_VALUE)
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    columns = tl.arange(0, PADDED_VALUE)
    tl.store(output + row * VALUE_SIZE + columns, merged, columns < VALUE_SIZE)
