"""Formats whose weights stay as a file has quantized them, in blocks with scales of their own.

A tile is one block of each of `PANEL` output features, interleaved field by field. It has the size
of those blocks, and a vector holds the same field of each. A format is how those fields give a
group's integers, its scale and its offset: `weight = scale * (integer - zero) + offset`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.functions import rounded, scale_for
from tokenwire_backends.transformers.cpu.compiler.isa import (
    IS_MODERN,
    PANEL,
    ByteProduct,
    fma,
)
from tokenwire_backends.transformers.cpu.compiler.tiles import Operand, Pointer, Tile

EACH_BYTE = 0x01010101


class Block(NamedTuple):
    """The fields of a block, for each of `columns` output features. With 1, this is a file's."""

    start: Pointer
    layout: str
    columns: int = PANEL

    def __call__(self, field: str, index: Operand = 0) -> Tile:
        """Read an element of a field, as float32 or as int32."""
        pointer = self.field(field) + index * self.columns
        if pointer.dtype == "float16" and not IS_MODERN:
            bits = tl.convert(tl.load(tl.cast(pointer, "int16"), self.columns), "int32")
            return tl.bits_as(bits << 13 & ~0x70000000, "float32") * 2.0**112
        values = tl.load(pointer, self.columns)
        return values if "float" in values.dtype else tl.convert(values, "int32")

    def bits(self, field: str, index: Operand, shift: Operand, count: int) -> Tile:
        """Read `count` bits of each byte of a word, which belong to four weights in a row."""
        return self(field, index) >> shift & ((1 << count) - 1) * EACH_BYTE

    def field(self, wanted: str) -> Pointer:
        offset = 0
        for name, dtype, count in fields(self.layout):
            if name == wanted:
                return tl.cast(self.start + offset * self.columns, dtype)
            offset += count * tl.bytes_of(dtype)
        raise KeyError(wanted)


def fields(layout: str) -> Iterator[tuple[str, str, int]]:
    """Parse a list such as `scale:float16 low:int32*4`."""
    for field in layout.split():
        name, _, kind = field.partition(":")
        dtype, _, count = kind.partition("*")
        yield name, dtype, int(count or 1)


class BlockFormat:
    """What all such formats share. An input is its bytes, its scale, and its sum.

    Each group of inputs has a scale of its own, and is rounded to 8 bits. The weights cannot be
    rotated, so a small group is what keeps an outlier from drowning its neighbours.
    """

    layout: str  # These are a block's fields, in the order of the file.
    depth: int = 32  # A block has this many weights.
    group: int = 32  # This many of them share a scale.
    largest: int  # The integers reach from 0 to this, unless it is `SIGNED`.
    zero: int = 0
    has_offset: bool = False  # Such a format has no `zero`, and is not `SIGNED`.
    height = max_narrow_rows = 4

    def __repr__(self) -> str:
        """Compiled code is kept under this text."""
        return f"{type(self).__name__}({vars(self)})"

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def integers(self, block: Block, part: Tile, step: Tile) -> Tile:
        """Return, as the bytes of a word, the four integers from `4 * step` on in group `part`."""
        raise NotImplementedError

    def scale(self, block: Block, part: Tile) -> Tile:
        return block("scale")

    def offset(self, block: Block, part: Tile) -> Tile:
        return block("offset")

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def block_bytes(self) -> int:
        return sum(count * tl.bytes_of(dtype) for _, dtype, count in fields(self.layout))

    @property
    def tile_bytes(self) -> int:
        return self.block_bytes * PANEL

    @property
    def steps(self) -> int:
        return self.group // 4

    @property
    def step_bytes(self) -> int:
        return self.tile_bytes * self.group // (self.depth * self.steps)

    @property
    def input_words(self) -> int:
        return self.group // 4 + 2

    @property
    def wide(self) -> "BlockFormat":
        return _Unpacked(self)

    def pack(
        self, row: Pointer, index: Operand, _: Operand, tile: Pointer, column: Operand
    ) -> None:
        source, target = Block(row + index * self.block_bytes, self.layout, 1), self._block(tile)
        for name, dtype, count in fields(self.layout):
            bits = f"int{8 * tl.bytes_of(dtype)}"
            values, first = (tl.cast(each.field(name), bits) for each in (source, target))
            for element in range(count):
                first[column + element * PANEL] = values[element]

    def read(self, row: Pointer, index: Operand, _: Operand, output: Pointer) -> None:
        block = Block(row + index * self.block_bytes, self.layout, 1)
        with tl.loop(0, self.depth // self.group) as part:
            integers = tl.convert(tl.bits_as(tl.join([*self._steps(block, part)]), "int8"), "int32")
            weights = (integers - self.zero) * self.scale(block, part)
            weights += self.offset(block, part) if self.has_offset else 0.0
            tl.store(output + part * self.group, weights)

    def prepare(self, values: Tile, inputs: Pointer) -> None:
        scale, after = scale_for(values), inputs + self.group // 4
        tl.store(tl.cast(inputs, "int8"), integers := rounded(values, scale))
        after[0], total = scale, tl.reduce(integers, tl.add)
        if self.has_offset:
            after[1] = total * scale
        else:
            tl.cast(after, "int32")[1] = total * -(self.zero + self._product.zero_point)

    def widen(self, tile: Pointer, part: Any, wide: Pointer) -> None:
        source, target = self._block(tile), self.wide._block(wide)
        for step, integers in enumerate(self._steps(source, part)):
            tl.store(target.field("integers") + step * PANEL, integers)
        tl.store(target.field("scale"), self.scale(source, part))
        if self.has_offset:
            tl.store(target.field("offset"), self.offset(source, part))

    def start(self, inputs: Pointer, height: int) -> Tile:
        return self._product.start(height)

    def add(self, sums: Tile, tile: Pointer, part: Any, step: Any, inputs: Pointer) -> Tile:
        weights = self.integers(self._block(tile), part, step)
        return self._product.add(sums, weights, tl.cast(inputs, "int32") + step, self.input_words)

    def finish(
        self, sums: Tile, tile: Pointer, part: Any, inputs: Pointer, totals: Pointer
    ) -> None:
        block = self._block(tile)
        scale = self.scale(block, part)
        offset = self.offset(block, part) if self.has_offset else None
        for index, row in enumerate(self._product.totals(sums).parts):
            own, after = Tile([row], "int32"), inputs + (index * self.input_words + self.group // 4)
            total = tl.load(totals + index * PANEL, PANEL)
            if offset:
                total = fma(offset, after[1], total)
            elif self.zero + self._product.zero_point:
                own += tl.cast(after, "int32")[1]
            tl.store(totals + index * PANEL, fma(own * scale, after[0], total))

    @property
    def _product(self) -> ByteProduct:
        return ByteProduct(self.largest, self.steps)

    def _block(self, tile: Pointer) -> Block:
        return Block(tile, self.layout)

    def _steps(self, block: Block, part: Tile) -> Iterator[Tile]:
        return (self.integers(block, part, tl.constant([n], "int64")) for n in range(self.steps))


class _Unpacked(BlockFormat):
    """One group of another format, with a byte for each weight, for use on many rows."""

    layout = "scale:float32 offset:float32 integers:int32*8"

    def __init__(self, packed: BlockFormat) -> None:
        self.depth = self.group = packed.group
        self.largest, self.zero, self.has_offset = packed.largest, packed.zero, packed.has_offset
        self._step_bytes = packed.step_bytes  # It is the packed tiles that are fetched.

    @property
    def step_bytes(self) -> int:
        return self._step_bytes

    def integers(self, block: Block, part: Tile, step: Tile) -> Tile:
        return block("integers", step)
