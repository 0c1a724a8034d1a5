"""GGUF's quantized types, as `ggml-common.h` lays them out. `part` counts a block's groups."""

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.isa import SIGNED, look_up
from tokenwire_backends.transformers.cpu.compiler.tiles import Tile
from tokenwire_backends.transformers.cpu.kernels.block_formats import EACH_BYTE, Block, BlockFormat

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _nibbles(block: Block, first_word: Tile | int, step: Tile) -> Tile:
    """A group's 16 bytes hold its first half in their low bits, and the second in the high."""
    return block.bits("low", first_word + (step & 3), step & 4, 4)


class Q4_0(BlockFormat):
    layout, largest, zero = "scale:float16 low:int32*4", 15, 8

    def integers(self, block: Block, part: Tile, step: Tile) -> Tile:
        return _nibbles(block, 0, step)


class Q4_1(Q4_0):
    layout, zero, has_offset = "scale:float16 offset:float16 low:int32*4", 0, True


class Q5_0(BlockFormat):
    layout, largest, zero = "scale:float16 high:int32 low:int32*4", 31, 16

    def integers(self, block: Block, part: Tile, step: Tile) -> Tile:
        # The product moves each of four bits to the fifth place of a byte of its own.
        high = (block("high") >> 4 * step & 15) * 0x02040810 & 16 * EACH_BYTE
        return _nibbles(block, 0, step) | high


class Q5_1(Q5_0):
    layout, zero, has_offset = "scale:float16 offset:float16 high:int32 low:int32*4", 0, True


class Q8_0(BlockFormat):
    layout, largest = "scale:float16 bytes:int32*8", SIGNED

    def integers(self, block: Block, part: Tile, step: Tile) -> Tile:
        return block("bytes", step)


class Q2_K(BlockFormat):
    layout = "scales:int8*16 low:int32*16 scale:float16 offset:float16"
    depth, group, largest, has_offset = 256, 16, 3, True

    def integers(self, block: Block, part: Tile, step: Tile) -> Tile:
        return _two_bits(block, "low", part, step)

    def scale(self, block: Block, part: Tile) -> Tile:
        return block("scale") * (block("scales", part) & 15)

    def offset(self, block: Block, part: Tile) -> Tile:
        return block("offset") * -1.0 * (block("scales", part) >> 4 & 15)


class Q3_K(BlockFormat):
    layout = "high:int32*8 low:int32*16 scales:int8*12 scale:float16"
    depth, group, largest, zero = 256, 16, 7, 4

    def integers(self, block: Block, part: Tile, step: Tile) -> Tile:
        high = block.bits("high", (part & 1) * 4 + step, part >> 1, 1)
        return _two_bits(block, "low", part, step) | high << 2

    def scale(self, block: Block, part: Tile) -> Tile:
        low = block("scales", part & 7) >> (part >> 3) * 4 & 15
        high = block("scales", (part & 3) + 8) >> (part >> 2) * 2 & 3
        return block("scale") * ((low | high << 4) - 32)


class Q4_K(BlockFormat):
    layout = "scale:float16 offset:float16 scales:int32*3 low:int32*32"
    depth, largest, has_offset = 256, 15, True

    def integers(self, block: Block, part: Tile, step: Tile) -> Tile:
        return block.bits("low", (part >> 1) * 8 + step, (part & 1) * 4, 4)

    def scale(self, block: Block, part: Tile) -> Tile:
        return block("scale") * self._six_bits(block, part, 0)

    def offset(self, block: Block, part: Tile) -> Tile:
        return block("offset") * -1.0 * self._six_bits(block, part, 1)

    def _six_bits(self, block: Block, part: Tile, word: int) -> Tile:
        """The first four groups have a byte each in `word`.

        The last four have the two high bits of those bytes, and half a byte of the third word.
        """
        late, shift = part >> 2, (part & 3) * 8
        low = block("scales", word + late * (2 - word)) >> shift + late * 4 * word & 15
        return low | block("scales", word) >> shift + late * 2 & 48


class Q5_K(Q4_K):
    layout, largest = "scale:float16 offset:float16 scales:int32*3 high:int32*8 low:int32*32", 31

    def integers(self, block: Block, part: Tile, step: Tile) -> Tile:
        return super().integers(block, part, step) | block.bits("high", step, part, 1) << 4


class Q6_K(BlockFormat):
    layout = "low:int32*32 high:int32*16 scales:int8*16 scale:float16"
    depth, group, largest, zero = 256, 16, 63, 32

    def integers(self, block: Block, part: Tile, step: Tile) -> Tile:
        low = block.bits("low", (part >> 3) * 16 + (part & 3) * 4 + step, part & 4, 4)
        return low | _two_bits(block, "high", part, step) << 4

    def scale(self, block: Block, part: Tile) -> Tile:
        return block("scale") * block("scales", part)


class IQ4_NL(BlockFormat):
    layout, largest = Q4_0.layout, SIGNED

    def integers(self, block: Block, part: Tile, step: Tile) -> Tile:
        return look_up(_NONLINEAR, _nibbles(block, 0, step))


class IQ4_XS(BlockFormat):
    layout = "scale:float16 high_scales:int16 scales:int32 low:int32*32"
    depth, largest = 256, SIGNED

    def integers(self, block: Block, part: Tile, step: Tile) -> Tile:
        return look_up(_NONLINEAR, _nibbles(block, part * 4, step))

    def scale(self, block: Block, part: Tile) -> Tile:
        low, high = block("scales") >> part * 4 & 15, block("high_scales") >> part * 2 & 3
        return block("scale") * ((low | high << 4) - 32)


class MXFP4(BlockFormat):
    layout, largest, zero = "exponent:int8 low:int32*4", 24, 12

    def integers(self, block: Block, part: Tile, step: Tile) -> Tile:
        return look_up([each + self.zero for each in _TWICE_E2M1], _nibbles(block, 0, step))

    def scale(self, block: Block, part: Tile) -> Tile:
        """Return half the block's power of two, or zero where that would be denormal."""
        return tl.bits_as(tl.maximum((block("exponent") & 255) - 1, 0) << 23, "float32")


def _two_bits(block: Block, field: str, part: Tile, step: Tile) -> Tile:
    """A run of 32 bytes holds 128 weights, the first 32 in its lowest bits."""
    return block.bits(field, (part >> 3) * 8 + (part & 1) * 4 + step, part & 6, 2)


GGUF_FORMATS = (Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4)
