"""How weights and inputs are stored for a matrix product.

A tile of weights holds `depth` input features of `PANEL` output features. The product takes it in
parts of `group` features, and each part in `steps`. A format says what a step does, and how a part
is added to the totals. Beyond `max_narrow_rows`, a part is first unpacked into the format `wide`.
"""

import sys
from dataclasses import dataclass
from typing import TypeAlias

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.functions import (
    hadamard,
    rounded,
    scale_for,
    swapped,
)
from tokenwire_backends.transformers.cpu.compiler.isa import ISA, PANEL, add_outer, dot4, fma
from tokenwire_backends.transformers.cpu.compiler.tiles import Operand, Pointer, Tile
from tokenwire_backends.transformers.cpu.kernels.block_formats import BlockFormat
from tokenwire_backends.transformers.cpu.kernels.checkpoint_formats import CHECKPOINT_FORMATS
from tokenwire_backends.transformers.cpu.kernels.gguf_formats import GGUF_FORMATS

GROUP = 64


@dataclass(frozen=True)
class FloatFormat:
    """Weights that are stored as `name`. All arithmetic is in float32."""

    name: str
    height = 6  # The sums of this many rows fit in the registers.
    depth = group = steps = input_words = GROUP

    @property
    def step_bytes(self) -> int:
        return PANEL * tl.bytes_of(self.name)

    @property
    def tile_bytes(self) -> int:
        return GROUP * self.step_bytes

    @property
    def max_narrow_rows(self) -> int:
        return sys.maxsize if self.name == "float32" else 32

    @property
    def wide(self) -> "FloatFormat":
        return FloatFormat("float32")

    def pack(
        self, row: Pointer, index: Operand, left: Operand, tile: Pointer, column: Operand
    ) -> None:
        """Write a row's weights for its tile number `index`, from which `left` features remain."""
        weights = tl.load(row + index * GROUP, GROUP, left)
        tl.scatter(tl.cast(tile, self.name) + column, weights, PANEL)

    def read(self, row: Pointer, index: Operand, left: Operand, output: Pointer) -> None:
        """Write the same weights to `output` as float32."""
        tl.store(output, tl.load(row + index * GROUP, GROUP, left), left)

    def prepare(self, values: Tile, inputs: Pointer) -> None:
        tl.store(inputs, values)

    def widen(self, tile: Pointer, _: Operand, wide: Pointer) -> None:
        with tl.loop(0, self.steps) as step:
            tl.store(tl.cast(wide, "float32") + step * PANEL, self._unpack(tile, step))

    def start(self, inputs: Pointer, height: int) -> Tile:
        return tl.full(height, PANEL, 0.0)

    def add(self, sums: Tile, tile: Pointer, _: Operand, step: Operand, inputs: Pointer) -> Tile:
        return add_outer(sums, inputs + step, self.input_words, self._unpack(tile, step))

    def finish(self, sums: Tile, tile: Pointer, _: Operand, __: Pointer, totals: Pointer) -> None:
        tl.store_rows(totals, tl.load_rows(totals, len(sums.parts), PANEL, PANEL) + sums, PANEL)

    def _unpack(self, tile: Pointer, step: Operand) -> Tile:
        return tl.load(tl.cast(tile, self.name) + step * PANEL, PANEL)


@dataclass(frozen=True)
class Int8Format:
    """Weights and inputs of 8 bits, with a scale for each group.

    Both are first rotated by one Hadamard matrix, which leaves their product as it is and spreads
    an outlier over its group. A tile is a bfloat16 scale for each column, and then bytes as
    [step][column][4]. An input is its bytes, its scale, and a sum that cancels the zero point.
    """

    name = "int8"
    height, max_narrow_rows = 4, sys.maxsize
    depth = group = GROUP
    steps, input_words = GROUP // 4, GROUP // 4 + 2
    step_bytes, tile_bytes = 4 * PANEL, (2 + GROUP) * PANEL

    @property
    def wide(self) -> "Int8Format":
        return self

    def pack(
        self, row: Pointer, index: Operand, left: Operand, tile: Pointer, column: Operand
    ) -> None:
        weights = hadamard(tl.load(row + index * GROUP, GROUP, left))
        # The scale is rounded up to what is stored, so that no weight is out of range.
        scale = tl.bits_as(tl.bits_as(scale_for(weights), "int32") + 0xFFFF & -0x10000, "float32")
        # Each of the two rotations has multiplied the product by the root of `GROUP`.
        tl.cast(tile, "bfloat16")[column] = scale * (1 / GROUP)
        quads = tl.bits_as(tl.convert(rounded(weights, scale) + ISA.zero_point, "int8"), "int32")
        tl.scatter(tl.cast(tile + 2 * PANEL, "int32") + column, quads, PANEL)

    def prepare(self, values: Tile, inputs: Pointer) -> None:
        values = hadamard(values)
        # Two neighbours add up to at most 128 once they are rounded, so `dot4` cannot saturate.
        # Every CPU keeps this rule, and so gives the same integers.
        inputs[self.steps] = scale = scale_for(values, values + swapped(values, 1))
        tl.store(tl.cast(inputs, "int8"), integers := rounded(values, scale))
        tl.cast(inputs, "int32")[self.steps + 1] = tl.reduce(integers, tl.add) * -ISA.zero_point

    def widen(self, tile: Pointer, _: Operand, wide: Pointer) -> None:
        tl.copy(wide, tile, tl.constant([self.tile_bytes], "int64"))

    def start(self, inputs: Pointer, height: int) -> Tile:
        offsets = tl.cast(inputs, "int32") + (self.steps + 1)
        return tl.full(height, PANEL, tl.load_rows(offsets, height, 1, self.input_words))

    def add(self, sums: Tile, tile: Pointer, _: Operand, step: Operand, inputs: Pointer) -> Tile:
        weights = tl.load(tl.cast(tile + 2 * PANEL, "int32") + step * PANEL, PANEL)
        return add_outer(sums, tl.cast(inputs, "int32") + step, self.input_words, weights, dot4)

    def finish(
        self, sums: Tile, tile: Pointer, _: Operand, inputs: Pointer, totals: Pointer
    ) -> None:
        before = tl.load_rows(totals, height := len(sums.parts), PANEL, PANEL)
        scales = tl.load_rows(inputs + self.steps, height, 1, self.input_words)
        sums *= tl.load(tl.cast(tile, "bfloat16"), PANEL)
        tl.store_rows(totals, fma(sums, scales, before), PANEL)


Format: TypeAlias = FloatFormat | Int8Format | BlockFormat
FLOAT_FORMATS = {name: FloatFormat(name) for name in ("float32", "bfloat16", "float16")}
FORMATS: dict[str, Format] = {**FLOAT_FORMATS, "int8": Int8Format()}
FORMATS |= {kind.__name__: kind() for kind in GGUF_FORMATS}
FORMATS |= {each.name: each for each in CHECKPOINT_FORMATS}
