"""How weights and inputs are stored for a matrix product.

A tile of weights holds `GROUP` input features of `PANEL` output features, in the order in which
the product reads them. The product takes a tile in `steps`, and a format says what each step does.
"""

from dataclasses import dataclass
from typing import TypeAlias

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.functions import ROUNDER, ROUNDER_BITS
from tokenwire_backends.transformers.cpu.compiler.isa import ISA, PANEL, add_outer, dot4, fma
from tokenwire_backends.transformers.cpu.compiler.tiles import Operand, Pointer, Tile

GROUP = 64


@dataclass(frozen=True)
class FloatFormat:
    """Weights that are stored as `name`. All arithmetic is in float32."""

    name: str
    height = 6  # The sums of this many rows fit in the registers.
    steps = input_words = GROUP

    @property
    def step_bytes(self) -> int:
        return PANEL * tl.bytes_of(self.name)

    @property
    def tile_bytes(self) -> int:
        return GROUP * self.step_bytes

    @property
    def widens(self) -> bool:
        """Tell whether it pays to turn a tile into float32 once, when there are many rows."""
        return self.name != "float32"

    def pack(self, weights: Tile, tile: Pointer, column: Operand) -> None:
        tl.scatter(tl.cast(tile, self.name) + column, weights, PANEL)

    def prepare(self, values: Tile, inputs: Pointer) -> None:
        tl.store(inputs, values)

    def unpack(self, tile: Pointer, step: Operand) -> Tile:
        return tl.load(tl.cast(tile, self.name) + step * PANEL, PANEL)

    def start(self, inputs: Pointer, height: int) -> Tile:
        return tl.full(height, PANEL, 0.0)

    def add(self, sums: Tile, weights: Tile, inputs: Pointer) -> Tile:
        return add_outer(sums, inputs, self.input_words, weights)

    def finish(self, totals: Tile, sums: Tile, tile: Pointer, inputs: Pointer) -> Tile:
        return totals + sums


@dataclass(frozen=True)
class Int8Format:
    """Weights and inputs of 8 bits, with a scale for each group.

    Both are first rotated by one Hadamard matrix, which leaves their product as it is and spreads
    an outlier over its group. A tile is a bfloat16 scale for each column, and then bytes as
    [step][column][4]. An input is its bytes, its scale, and a sum that cancels the zero point.
    """

    name = "int8"
    height, widens = 4, False
    steps, input_words = GROUP // 4, GROUP // 4 + 2
    step_bytes, tile_bytes = 4 * PANEL, (2 + GROUP) * PANEL

    def pack(self, weights: Tile, tile: Pointer, column: Operand) -> None:
        weights = _rotated(weights)
        # The scale is rounded up to what is stored, so that no weight is out of range.
        scale = tl.bits_as(tl.bits_as(_scale_for(weights), "int32") + 0xFFFF & -0x10000, "float32")
        # Each of the two rotations has multiplied the product by the root of `GROUP`.
        tl.cast(tile, "bfloat16")[column] = scale * (1 / GROUP)
        quads = tl.bits_as(tl.convert(_rounded(weights, scale) + ISA.zero_point, "int8"), "int32")
        tl.scatter(tl.cast(tile + 2 * PANEL, "int32") + column, quads, PANEL)

    def prepare(self, values: Tile, inputs: Pointer) -> None:
        values = _rotated(values)
        # Two neighbours add up to at most 128 once they are rounded, so `dot4` cannot saturate.
        # Every CPU keeps this rule, and so gives the same integers.
        inputs[self.steps] = scale = _scale_for(values, values + _swapped(values, 1))
        tl.store(tl.cast(inputs, "int8"), rounded := _rounded(values, scale))
        tl.cast(inputs, "int32")[self.steps + 1] = tl.reduce(rounded, tl.add) * -ISA.zero_point

    def unpack(self, tile: Pointer, step: Operand) -> Tile:
        return tl.load(tl.cast(tile + 2 * PANEL, "int32") + step * PANEL, PANEL)

    def start(self, inputs: Pointer, height: int) -> Tile:
        offsets = tl.cast(inputs, "int32") + (self.steps + 1)
        return tl.full(height, PANEL, tl.load_rows(offsets, height, 1, self.input_words))

    def add(self, sums: Tile, weights: Tile, inputs: Pointer) -> Tile:
        return add_outer(sums, tl.cast(inputs, "int32"), self.input_words, weights, dot4)

    def finish(self, totals: Tile, sums: Tile, tile: Pointer, inputs: Pointer) -> Tile:
        scales = tl.load_rows(inputs + self.steps, len(sums.parts), 1, self.input_words)
        return fma(sums * tl.load(tl.cast(tile, "bfloat16"), PANEL), scales, totals)


Format: TypeAlias = FloatFormat | Int8Format
FORMATS: dict[str, Format] = {
    name: FloatFormat(name) for name in ("float32", "bfloat16", "float16")
}
FORMATS["int8"] = Int8Format()


def float32() -> Format:
    return FORMATS["float32"]


def _swapped(values: Tile, distance: int) -> Tile:
    return tl.shuffle(values, [lane ^ distance for lane in range(GROUP)])


def _rotated(values: Tile) -> Tile:
    """Apply the fast Walsh-Hadamard transform."""
    for distance in (1, 2, 4, 8, 16, 32):
        signs = tl.constant([-1 if lane & distance else 1 for lane in range(GROUP)], "float32")
        values = fma(signs, values, _swapped(values, distance))
    return values


def _scale_for(*groups: Tile) -> Tile:
    # The bits of positive floats are ordered as the floats are, and a NaN's are the largest.
    largest = tl.reduce(tl.join([tl.bits_as(abs(each), "int32") for each in groups]), tl.maximum)
    return tl.bits_as(largest, "float32") * (1 / 127)


def _rounded(values: Tile, scale: Tile) -> Tile:
    inverse = tl.where(scale > 1e-30, 1.0 / scale, 0.0)
    return tl.bits_as(fma(values, inverse, ROUNDER), "int32") - ROUNDER_BITS
