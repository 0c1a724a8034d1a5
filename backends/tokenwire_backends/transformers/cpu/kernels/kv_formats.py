"""How one head's keys and values are stored in a block, and how attention multiplies by them.

Keys are [step][token] and values [step][feature], behind a header each. A step is one element,
which holds `depth` features of a key, or one feature of `depth` tokens' values.
"""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.functions import (
    hadamard,
    rounded,
    scale_for,
    swapped,
)
from tokenwire_backends.transformers.cpu.compiler.isa import (
    ISA,
    PANEL,
    SIGNED,
    ByteProduct,
    add_outer,
    fma,
    unsigned_dot4,
)
from tokenwire_backends.transformers.cpu.compiler.tiles import Operand, Pointer, Tile

BLOCK, PARTITION = 16, 256
GROUP = 64  # The weights of this many positions share a scale.
MAX_KEY_SIZE, MAX_SHARING = 1024, 256  # With these, a task's queries fit in its scratch memory.
# Prepared queries lie this many floats apart, and their scores that many. If the strides were not
# constants, LLVM would move sums to the stack.
QUERY_STRIDE, SCORE_STRIDE = MAX_KEY_SIZE * 5 // 4 + 16, PARTITION + 16


@dataclass(frozen=True)
class FloatKv:
    """Keys and values that are stored as `dtype`. All arithmetic is in float32."""

    dtype: str
    depth, height, key_header, value_header = 1, 6, 0, 0

    def padded(self, size: Any) -> Any:
        """Return how many features are stored for a head of this size."""
        return size

    def elements(self, key_size: int, value_size: int) -> tuple[int, int]:
        """Return how many elements a head's keys take in a block, and how many its values."""
        return BLOCK * key_size, BLOCK * value_size

    def store_key(self, key: Pointer, size: Any, keys: Pointer, place: Any, _: Pointer) -> None:
        with tl.loop(0, size) as feature:
            keys[feature * BLOCK + place] = key[feature]

    def store_value(
        self, value: Pointer, size: Any, values: Pointer, place: Any, _: Pointer
    ) -> None:
        _copy_scaled(value, size, 1.0, values + place * size)

    def prepare_query(self, source: Pointer, size: Any, scale: Operand, query: Pointer) -> None:
        _copy_scaled(source, size, scale, query)

    def start_scores(self, queries: Pointer, height: int) -> Tile:
        return tl.full(height, PANEL, 0.0)

    def add_keys(self, sums: Tile, keys: Tile, queries: Pointer) -> Tile:
        return add_outer(sums, queries, QUERY_STRIDE, keys)

    def finish_scores(self, sums: Tile, *_: Any) -> Tile:
        return sums

    def prepare_weights(self, weights: Pointer, values: Pointer, blocks: Tile) -> None:
        """A group's weights are used as they are."""

    def start_values(self, height: int) -> Tile:
        return tl.full(height, PANEL, 0.0)

    def add_values(self, sums: Tile, values: Tile, weights: Pointer) -> Tile:
        return add_outer(sums, weights, SCORE_STRIDE, values)

    def finish_values(self, sums: Tile, _: Pointer, totals: Tile) -> Tile:
        return totals + sums

    def restore(self, output: Pointer, size: Any) -> None:
        """The weighted values are the output as they are."""


@dataclass(frozen=True)
class Int8Kv:
    """Keys, values, queries and weights of 8 bits. The first three are rotated by `_rotate`.

    Much of a key is common to its neighbours, and in some models that part is so large that 8 bits
    would leave little of the rest. So a block keeps the direction of its first key, the anchor,
    and a key is a multiple of the anchor plus 8-bit integers. Only the integers meet a rounded
    query. A token depends on no later one, so it can be overwritten, and its block copied.

    The keys' header is each token's scale and its multiple, and the anchor's bytes follow the keys.
    The values' header is each token's scale.
    """

    dtype, depth, key_header, value_header = "int32", 4, 2 * BLOCK, BLOCK
    height = 6 if ISA.name == "avx512-vnni" else 4
    scoring = ByteProduct(SIGNED, MAX_KEY_SIZE // 4)
    # A query is its scale, a sum that cancels the keys' zero point, its bytes, and its floats.
    query_bytes, query_floats = 2, QUERY_STRIDE - MAX_KEY_SIZE

    def padded(self, size: Any) -> Any:
        return size + (BLOCK - 1) & -BLOCK

    def elements(self, key_size: int, value_size: int) -> tuple[int, int]:
        key_size, value_size = self.padded(key_size), self.padded(value_size)
        words = self.padded(key_size // 4)  # Whatever follows them starts at a cache line.
        return self.key_header + 4 * key_size + words, self.value_header + 4 * value_size

    def store_key(self, key: Pointer, size: Any, keys: Pointer, place: Any, own: Pointer) -> None:
        size = _rotated_copy(key, size, own)
        anchor, header = self._anchor(keys, size), tl.cast(keys, "float32")
        with tl.builder.get().if_then(tl.scalar(place == 0)):
            scale = _scale_of(own, size)
            with tl.loop(0, size, BLOCK) as first:
                tl.store(anchor + first, rounded(tl.load(own + first, BLOCK), scale))
        header[BLOCK + place] = multiple = _dot(own, anchor, size) / tl.maximum(
            _dot(anchor, anchor, size), 1.0
        )
        with tl.loop(0, size, BLOCK) as first:
            rest = fma(tl.load(anchor + first, BLOCK), multiple * -1.0, tl.load(own + first, BLOCK))
            tl.store(own + first, rest)
        header[place] = scale = _scale_of(own, size)
        with tl.loop(0, size, BLOCK) as first:
            integers = rounded(tl.load(own + first, BLOCK), scale)
            quads = tl.bits_as(tl.convert(integers, "int8"), "int32")
            tl.scatter(keys + (self.key_header + first * 4 + place), quads, BLOCK)

    def store_value(
        self, value: Pointer, size: Any, values: Pointer, place: Any, own: Pointer
    ) -> None:
        size = _rotated_copy(value, size, own)
        tl.cast(values, "float32")[place] = scale = _scale_of(own, size)
        words, shift = values + (self.value_header + (place >> 2) * size), (place & 3) * 8
        with tl.loop(0, size, BLOCK) as first:
            new = rounded(tl.load(own + first, BLOCK), scale) << shift
            old = tl.load(words + first, BLOCK)
            tl.store(words + first, old ^ (old ^ new) & tl.constant([255], "int32") << shift)

    def prepare_query(self, source: Pointer, size: Any, scale: Operand, query: Pointer) -> None:
        floats = query + self.query_floats
        size = _rotated_copy(source, size, floats, scale)
        query[0] = step = _scale_of(floats, size)

        def store(first: Tile, total: Tile) -> Tile:
            integers = rounded(tl.load(floats + first, BLOCK), step)
            tl.store(tl.cast(query + self.query_bytes, "int8") + first, integers)
            return total + integers

        total = tl.fold(size, BLOCK, tl.constant([0] * BLOCK, "int32"), store)
        tl.cast(query, "int32")[1] = tl.reduce(total, tl.add) * -self.scoring.zero_point

    def start_scores(self, queries: Pointer, height: int) -> Tile:
        offsets = tl.load_rows(tl.cast(queries, "int32") + 1, height, 1, QUERY_STRIDE)
        return tl.full(height, PANEL, offsets)

    def add_keys(self, sums: Tile, keys: Tile, queries: Pointer) -> Tile:
        quads = tl.cast(queries, "int32") + self.query_bytes
        return self.scoring.add(sums, keys, quads, QUERY_STRIDE)

    def finish_scores(
        self, sums: Tile, keys: Pointer, blocks: Tile, size: Any, queries: Pointer
    ) -> Tile:
        height, size, header = len(sums.parts), self.padded(size), tl.cast(keys, "float32")
        scores = (
            sums * tl.gather(header, blocks, BLOCK) * tl.load_rows(queries, height, 1, QUERY_STRIDE)
        )
        anchors, floats = self._anchor(keys, size), queries + self.query_floats

        def add(first: Tile, products: Tile) -> Tile:
            own = tl.load_rows(floats + first, height, BLOCK, QUERY_STRIDE)
            repeated = tl.shuffle(own, [lane % BLOCK for lane in range(PANEL)])
            return fma(tl.gather(anchors + first, blocks * 4, BLOCK), repeated, products)

        products = tl.fold(size, BLOCK, tl.full(height, PANEL, 0.0), add)
        for distance in (8, 4, 2, 1):  # This leaves a block's sum in each of its lanes.
            products += swapped(products, distance)
        return fma(products, tl.gather(header + BLOCK, blocks, BLOCK), scores)

    def prepare_weights(self, weights: Pointer, values: Pointer, blocks: Tile) -> None:
        """Replace a group's weights by bytes and then their scale, which include the values'."""
        own, scales = tl.load(weights, GROUP), tl.gather(tl.cast(values, "float32"), blocks, BLOCK)
        own = tl.where(own == 0.0, 0.0, own * scales)  # A scale that is not seen may be a NaN.
        # Two neighbours add up to at most 256, so `unsigned_dot4` cannot saturate.
        scale = scale_for(own + swapped(own, 1)) * (127 / 255)
        tl.store(tl.cast(weights, "int8"), rounded(own, scale))
        weights[GROUP // 4] = scale

    def start_values(self, height: int) -> Tile:
        return tl.full(height, PANEL, tl.constant([0], "int32"))

    def add_values(self, sums: Tile, values: Tile, weights: Pointer) -> Tile:
        return add_outer(sums, tl.cast(weights, "int32"), SCORE_STRIDE, values, unsigned_dot4)

    def finish_values(self, sums: Tile, weights: Pointer, totals: Tile) -> Tile:
        return fma(
            sums, tl.load_rows(weights + GROUP // 4, len(sums.parts), 1, SCORE_STRIDE), totals
        )

    def restore(self, output: Pointer, size: Any) -> None:
        _rotate(output, self.padded(size))

    def _anchor(self, keys: Pointer, size: Tile) -> Pointer:
        return tl.cast(keys + (self.key_header + 4 * size), "int8")


KvFormat: TypeAlias = FloatKv | Int8Kv


def _copy_scaled(source: Pointer, size: Tile, scale: Operand, target: Pointer) -> None:
    with tl.loop(0, size, BLOCK) as first:
        tl.store(target + first, tl.load(source + first, BLOCK, size - first) * scale, size - first)


def _rotated_copy(source: Pointer, size: Any, target: Pointer, scale: Operand = 1.0) -> Any:
    """Write the vector padded with zeros and rotated, and return its new size."""
    with tl.loop(0, size, BLOCK) as first:
        tl.store(target + first, tl.load(source + first, BLOCK, size - first) * scale)
    _rotate(target, size := Int8Kv().padded(size))
    return size


def _rotate(vector: Pointer, size: Tile) -> None:
    """Multiply by an orthonormal Hadamard matrix, which is its own inverse.

    The vector is taken in parts, of the largest power of two up to 256 that divides its size.
    """
    with tl.loop(0, size, BLOCK) as first:
        tl.store(vector + first, hadamard(tl.load(vector + first, BLOCK)) * BLOCK**-0.5)
    for distance in (16, 32, 64, 128):
        stop = tl.where((size & 2 * distance - 1) == 0, size, 0)
        with tl.loop(0, stop, 2 * distance) as first:
            low, high = (tl.load(vector + (first + n), distance) for n in (0, distance))
            tl.store(vector + first, (low + high) * math.sqrt(0.5))
            tl.store(vector + (first + distance), (low - high) * math.sqrt(0.5))


def _scale_of(vector: Pointer, size: Tile) -> Tile:
    def largest(first: Tile, most: Tile) -> Tile:
        return tl.maximum(abs(tl.load(vector + first, BLOCK)), most)

    return scale_for(tl.fold(size, BLOCK, tl.full(1, BLOCK, 0.0), largest))


def _dot(left: Pointer, right: Pointer, size: Tile) -> Any:
    def add(first: Tile, total: Tile) -> Tile:
        return fma(tl.load(left + first, BLOCK), tl.load(right + first, BLOCK), total)

    return tl.reduce(tl.fold(size, BLOCK, tl.full(1, BLOCK, 0.0), add), tl.add)
