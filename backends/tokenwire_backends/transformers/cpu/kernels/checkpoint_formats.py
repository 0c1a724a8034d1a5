"""The formats of quantized safetensors checkpoints, whose loader lays the blocks out.

A block has one scale, in the checkpoint's own type, and is as deep as its groups allow.
"""

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.isa import (
    IS_MODERN,
    PANEL,
    SIGNED,
    add_outer,
    fma,
)
from tokenwire_backends.transformers.cpu.compiler.tiles import Operand, Pointer, Tile
from tokenwire_backends.transformers.cpu.kernels.block_formats import Block, BlockFormat

DEPTHS = (128, 64, 32)
SCALE_TYPES = ("float16", "bfloat16", "float32")


class ScaledFormat(BlockFormat):
    bits = 8
    has_zero_point = False
    unit = "int32"  # The weights of all of a tile's columns are interleaved in units of this type.

    def __init__(self, depth: int, scale_type: str) -> None:
        self.depth, self._scale_type = depth, scale_type
        count, zero = depth * self.bits // 8 // tl.bytes_of(self.unit), "zero:int8 "
        self.layout = f"scale:{scale_type} {zero * self.has_zero_point}weights:{self.unit}*{count}"

    @property
    def name(self) -> str:
        return f"{type(self).__name__}/{self.depth}/{self._scale_type}"


class Int4(ScaledFormat):
    """Each 16 bytes hold 16 weights in their low bits, and the next 16 in their high bits."""

    bits, largest, zero = 4, 15, 8

    def integers(self, block: Block, part: Tile, step: Tile) -> Tile:
        return block.bits("weights", part * 4 + (step & 3), step & 4, 4)


class ShiftedInt4(Int4):
    zero, has_offset, has_zero_point = 0, True, True

    def offset(self, block: Block, part: Tile) -> Tile:
        return block("scale") * (0 - block("zero"))


class Int8(ScaledFormat):
    largest = SIGNED

    def integers(self, block: Block, part: Tile, step: Tile) -> Tile:
        return block("weights", part * 8 + step)


class _InFloats(ScaledFormat):
    """Weights that no product of bytes can take. Their inputs are not rounded."""

    unit = "int8"
    height, max_narrow_rows = 6, 6

    def value(self, block: Block, index: Operand) -> Tile:
        """Return a weight before it is scaled."""
        raise NotImplementedError

    @property
    def steps(self) -> int:
        return self.group

    @property
    def input_words(self) -> int:
        return self.group

    @property
    def wide(self) -> BlockFormat:
        return _Widened(self.group, "float32")

    def read(self, row: Pointer, index: Operand, _: Operand, output: Pointer) -> None:
        block = Block(row + index * self.block_bytes, self.layout, 1)
        with tl.loop(0, self.depth) as step:
            output[step] = self.value(block, step) * self.scale(block, step)

    def prepare(self, values: Tile, inputs: Pointer) -> None:
        tl.store(inputs, values)

    def widen(self, tile: Pointer, part: Tile, wide: Pointer) -> None:
        source, target = Block(tile, self.layout), Block(wide, self.wide.layout)
        tl.store(target.field("scale"), self.scale(source, part))
        with tl.loop(0, self.steps) as step:
            values = self.value(source, part * self.group + step)
            tl.store(target.field("weights") + step * PANEL, values)

    def start(self, inputs: Pointer, height: int) -> Tile:
        return tl.full(height, PANEL, 0.0)

    def add(self, sums: Tile, tile: Pointer, part: Tile, step: Operand, inputs: Pointer) -> Tile:
        values = self.value(Block(tile, self.layout), part * self.group + step)
        return add_outer(sums, inputs + step, self.input_words, values)

    def finish(self, sums: Tile, tile: Pointer, part: Tile, _: Pointer, totals: Pointer) -> None:
        before = tl.load_rows(totals, len(sums.parts), PANEL, PANEL)
        tl.store_rows(totals, fma(sums, self.scale(Block(tile, self.layout), part), before), PANEL)


class _Widened(_InFloats):
    bits, unit = 32, "float32"

    def value(self, block: Block, index: Operand) -> Tile:
        return block("weights", index)


class ShiftedInt8(_InFloats):
    """The difference of two bytes needs nine bits."""

    has_zero_point = True

    def value(self, block: Block, index: Operand) -> Tile:
        return tl.convert(block("weights", index) - block("zero"), "float32")


class Float8(_InFloats):
    """E4M3. Its bits move to their places in a wider float, where they mean 1/256 of the value."""

    def value(self, block: Block, index: Operand) -> Tile:
        if not IS_MODERN:
            return tl.bits_as(block("weights", index) << 20 & ~0x78000000, "float32") * 2.0**112
        halves = tl.convert(
            tl.load(block.field("weights") + index * block.columns, block.columns), "int16"
        )
        return tl.convert(tl.bits_as(halves << 7 & ~0x4000, "float16"), "float32")

    def scale(self, block: Block, part: Tile) -> Tile:
        return block("scale") * 256.0


CHECKPOINT_FORMATS = [
    kind(depth, scale_type)
    for kind in (Int4, ShiftedInt4, Int8, ShiftedInt8, Float8)
    for depth in DEPTHS
    for scale_type in SCALE_TYPES
]
