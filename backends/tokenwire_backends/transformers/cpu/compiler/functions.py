"""Functions of floats, on tiles. The C library's would differ from one machine to another."""

import math
from collections.abc import Sequence

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.isa import fma
from tokenwire_backends.transformers.cpu.compiler.tiles import Tile, bits_as, convert, where

# Adding 1.5 * 2^23 rounds a float32 to an integer, and leaves that integer in the low bits.
ROUNDER, ROUNDER_BITS = 12582912.0, 0x4B400000
# A result far below this exponent would make its products denormal, and so slow.
_MIN_EXPONENT, _MAX_EXPONENT = -60.0, 88.0


def polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    """The coefficients go from the constant term upwards."""
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = fma(result, x, coefficient)
    return result


def exp(x: Tile) -> Tile:
    x = tl.clamp(x, _MIN_EXPONENT, _MAX_EXPONENT)
    shifted = fma(x, 1 / math.log(2), ROUNDER)
    power = shifted - ROUNDER
    # ln 2 is split in two, so that the first product is exact.
    rest = fma(power, 0.693359375 - math.log(2), fma(power, -0.693359375, x))
    series = polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    return series * bits_as(bits_as(shifted, "int32") + 127 << 23, "float32")


def log(x: Tile, offset: float = 0.0) -> Tile:
    """Return ln(offset + x), from the series of atanh."""
    whole = convert(x, "float64") + offset
    # This leaves a mantissa within a root of 2 of 1.
    power = bits_as(whole, "int64") - 0x3FE6A09E667F3BCD >> 52
    mantissa = bits_as(bits_as(whole, "int64") - (power << 52), "float64")
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = ratio * polynomial(ratio * ratio, [2 / n for n in range(1, 12, 2)])
    finite = convert(fma(convert(power, "int32"), math.log(2), series), "float32")
    others = where(whole == 0.0, -math.inf, where(whole > 0.0, math.inf, math.nan))
    return where((whole > 0.0) & (whole < math.inf), finite, others)


def sin(x: Tile, phase: float = 0.0) -> Tile:
    """The angles of far positions are large, so they are reduced in float64."""
    turns = fma(convert(x, "float64"), 1 / math.tau, phase)
    angle = (turns - tl.intrinsic("floor", turns + 0.5)) * math.tau
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(11)]
    return convert(angle * polynomial(angle * angle, terms), "float32")


def sigmoid(x: Tile) -> Tile:
    return 1.0 / (1.0 + exp(tl.maximum(x, _MIN_EXPONENT) * -1.0))


def tanh(x: Tile) -> Tile:
    return fma(sigmoid(x + x), 2.0, -1.0)


def gelu(x: Tile, approximate: str) -> Tile:
    if approximate == "tanh":
        return x * sigmoid(x * polynomial(x * x, [1.59576912, 1.59576912 * 0.044715]))
    # erfc is formula 7.1.26 of Abramowitz and Stegun, whose error is below 1.5e-7.
    z = abs(x) * math.sqrt(0.5)
    terms = [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
    tail = 0.5 * polynomial(1.0 / fma(z, 0.3275911, 1.0), terms) * exp(z * z * -1.0)
    return x * where(x < 0.0, tail, 1.0 - tail)


def swapped(values: Tile, distance: int) -> Tile:
    """Exchange the lanes whose numbers differ only in the bit `distance`."""
    return tl.shuffle(values, [lane ^ distance for lane in range(values.width)])


def hadamard(values: Tile) -> Tile:
    """Apply the fast Walsh-Hadamard transform, which multiplies a norm by the root of the width."""
    for distance in (1 << bit for bit in range(values.width.bit_length() - 1)):
        signs = [-1 if lane & distance else 1 for lane in range(values.width)]
        values = fma(tl.constant(signs, "float32"), values, swapped(values, distance))
    return values


def scale_for(*groups: Tile) -> Tile:
    """Return the scale with which the largest magnitude becomes 127."""
    # The bits of positive floats are ordered as the floats are, and a NaN's are the largest.
    largest = tl.reduce(tl.join([bits_as(abs(each), "int32") for each in groups]), tl.maximum)
    return bits_as(largest, "float32") * (1 / 127)


def rounded(values: Tile, scale: Tile) -> Tile:
    """Return the nearest multiples of `scale`, as integers."""
    inverse = where(scale > 1e-30, 1.0 / scale, 0.0)
    return bits_as(fma(values, inverse, ROUNDER), "int32") - ROUNDER_BITS
