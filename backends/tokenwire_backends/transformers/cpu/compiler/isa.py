"""All that differs from one instruction set to another."""

import ctypes
import os
import platform
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir

from tokenwire_backends.errors import LoadError
from tokenwire_backends.transformers.cpu.compiler import tiles
from tokenwire_backends.transformers.cpu.compiler.tiles import (
    Operand,
    Pointer,
    Tile,
    bits_as,
    constant,
)


def _call(name: str, result: Tile, *operands: Tile) -> Tile:
    rows = zip(*(each.parts for each in operands), strict=True)
    return Tile(
        [tiles.call(f"llvm.{name}", result.parts[0].type, *row) for row in rows], result.dtype
    )


def _dot4_vnni(sums: Tile, weights: Tile, inputs: Tile) -> Tile:
    # Newer versions of LLVM take bytes here, and upgrade this older form as they read it.
    return _call(f"x86.avx512.vpdpbusd.{32 * sums.width}", sums, sums, weights, inputs)


def _dot4_in_pairs(sums: Tile, weights: Tile, inputs: Tile) -> Tile:
    """Add in pairs first. Those saturate at 16 bits, which the format of the inputs rules out."""
    return sums + _add_pairs(_dot2(weights, inputs))


def _dot2(unsigned: Tile, signed: Tile) -> Tile:
    """Return, in each half of a word, the dot product of the two bytes there."""
    name = "x86.avx2.pmadd.ub.sw" if ISA.lanes == 8 else "x86.avx512.pmaddubs.w.512"
    unsigned, signed = bits_as(unsigned, "int8"), bits_as(signed, "int8")
    return _call(name, bits_as(signed, "int16"), unsigned, signed)


def _add_pairs(pairs: Tile) -> Tile:
    name = "x86.avx2.pmadd.wd" if ISA.lanes == 8 else "x86.avx512.pmaddw.d.512"
    ones = tiles.full(len(pairs.parts), pairs.width, constant([1], "int16"))
    return _call(name, bits_as(pairs, "int32"), pairs, ones)


def _with_signs(values: Tile, signs: Tile) -> Tile:
    """Negate each byte whose sign is negative. One whose sign is zero may become zero."""
    values, signs = bits_as(values, "int8"), bits_as(signs, "int8")
    if ISA.lanes == 8:
        return bits_as(_call("x86.avx2.psign.b", values, values, signs), "int32")
    return bits_as(tiles.where(signs < 0, 0 - values, values), "int32")


def _dot4_neon(sums: Tile, weights: Tile, inputs: Tile) -> Tile:
    operands = sums, bits_as(weights, "int8"), bits_as(inputs, "int8")
    return _call("aarch64.neon.sdot.v4i32.v16i8", sums, *operands)


def _dot4_portable(sums: Tile, weights: Tile, inputs: Tile) -> Tile:
    for shift in range(0, 32, 8):
        sums += (weights << shift >> 24) * (inputs << shift >> 24)
    return sums


class InstructionSet(NamedTuple):
    name: str
    features: str  # These have LLVM's names.
    lanes: int  # A register holds this many floats.
    panel: int  # A product keeps this many sums in registers for each of its rows.
    zero_point: int  # x86 multiplies unsigned bytes by signed ones, so weights are raised by this.
    dot4: Callable[[Tile, Tile, Tile], Tile]


_AVX2 = "avx2 fma f16c bmi2"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
INSTRUCTION_SETS = (
    InstructionSet("avx512-vnni", f"{_AVX512} avx512vnni", 16, 64, 128, _dot4_vnni),
    InstructionSet("avx512", _AVX512, 16, 64, 128, _dot4_in_pairs),
    InstructionSet("avx-vnni", f"{_AVX2} avxvnni", 8, 16, 128, _dot4_vnni),
    InstructionSet("avx2", _AVX2, 8, 16, 128, _dot4_in_pairs),
    InstructionSet("neon-dotprod", "dotprod", 4, 16, 0, _dot4_neon),
    InstructionSet("portable", "", 4, 16, 0, _dot4_portable),
)


def supported() -> list[InstructionSet]:
    """Return the instruction sets that this CPU runs, fastest first."""
    features: Any = {}
    if platform.machine() == "x86_64":
        features = llvm.get_host_cpu_features()
    elif platform.machine() in ("aarch64", "arm64"):
        # LLVM cannot list the features of Apple's CPUs, which all have the dot product.
        features = {"dotprod": sys.platform == "darwin" or _has_dot_product()}
    return [each for each in INSTRUCTION_SETS if all(map(features.get, each.features.split()))]


def _has_dot_product() -> bool:
    at_hwcap, hwcap_asimddp = 16, 1 << 20
    return bool(ctypes.CDLL(None).getauxval(at_hwcap) & hwcap_asimddp)


def _choose(name: str | None, choices: Sequence[InstructionSet]) -> InstructionSet:
    by_name = {each.name: each for each in choices}
    if name and name not in by_name:
        names = ", ".join(each.name for each in supported())
        raise LoadError(f"this CPU cannot run TOKENWIRE_ISA={name}; use one of {names}")
    return by_name[name] if name else supported()[0]


def check_cpu() -> None:
    """Code can be compiled for any instruction set, but running it here could end the process."""
    _choose(ISA.name, supported())


ISA = _choose(os.environ.get("TOKENWIRE_ISA"), INSTRUCTION_SETS)
PANEL = ISA.panel
SIGNED = -128
_IN_PAIRS = ISA.dot4 is _dot4_in_pairs
_LOOK_UPS = {16: "x86.avx512.pshuf.b.512", 8: "x86.avx2.pshuf.b", 4: "aarch64.neon.tbl1.v16i8"}
# An x86 CPU from before AVX2 has neither fused multiply-add nor conversions of float16.
IS_MODERN = bool(ISA.features) or platform.machine() != "x86_64"


def dot4(weights: Tile, inputs: Tile, sums: Tile) -> Tile:
    """Add to each sum the dot product of the four bytes of its weight and of its input."""
    return _by_register(ISA.dot4, sums, weights, inputs)


def unsigned_dot4(signed: Tile, unsigned: Tile, sums: Tile) -> Tile:
    """Like `dot4`, for bytes up to 255 of which two neighbours add up to at most 256."""
    if ISA.zero_point:
        return dot4(unsigned, signed, sums)
    # Only signed bytes can be multiplied here, so each is lowered by 128, and that is made up for.
    lowest = constant([-0x7F7F7F80], "int32")
    return dot4(unsigned ^ lowest, signed, sums) - dot4(lowest, signed, sums & 0)


class ByteProduct(NamedTuple):
    """Exact sums of weights times inputs from -127 to 127, with four of each in a step."""

    largest: int  # The weights reach from 0 to this, which is below 128, unless it is `SIGNED`.
    steps: int

    @property
    def zero_point(self) -> int:
        """Return what is added to each weight, and must be taken away from the totals."""
        return ISA.zero_point if self.largest == SIGNED and not _IN_PAIRS else 0

    def start(self, height: int) -> Tile:
        zeros = tiles.full(height, PANEL, constant([0], "int32"))
        # Sums that are sure to fit stay in 16 bits, which halves the multiplications.
        fits = self.steps * 2 * 127 * abs(self.largest) < 2**15
        return bits_as(zeros, "int16") if _IN_PAIRS and fits else zeros

    def add(self, sums: Tile, weights: Tile, inputs: Pointer, stride: Operand) -> Tile:
        if sums.dtype == "int16":
            return add_outer(sums, inputs, stride, weights, _add_dot2)
        if self.largest == SIGNED and _IN_PAIRS:
            return add_outer(sums, inputs, stride, weights, _signed_dot4)
        raised = weights ^ -0x7F7F7F80 if self.zero_point else weights
        return add_outer(sums, inputs, stride, raised, dot4)

    def totals(self, sums: Tile) -> Tile:
        return _by_register(_add_pairs, sums) if sums.dtype == "int16" else sums


def _add_dot2(weights: Tile, inputs: Tile, sums: Tile) -> Tile:
    return sums + _by_register(_dot2, weights, inputs)


def _signed_dot4(weights: Tile, inputs: Tile, sums: Tile) -> Tile:
    """The weights' signs move to the inputs, so that no pair can saturate."""
    magnitudes, signed = (_by_register(_with_signs, each, weights) for each in (weights, inputs))
    return dot4(magnitudes, signed, sums)


def look_up(table: Sequence[int], indices: Tile) -> Tile:
    """Replace each byte of some words, which must be below 16, by that entry of the table."""

    def in_register(words: Tile) -> Tile:
        own = bits_as(words, "int8")
        if not ISA.features:
            choices = (tiles.where(own == n, constant([v], "int8"), 0) for n, v in enumerate(table))
            return bits_as(sum(choices, own & 0), "int32")
        entries = constant([*table] * (ISA.lanes // 4), "int8")
        return bits_as(_call(_LOOK_UPS[ISA.lanes], own, entries, own), "int32")

    padded = tiles.full(1, max(indices.width, ISA.lanes), indices)
    return tiles.shuffle(_by_register(in_register, padded), range(indices.width))


def _by_register(function: Callable[..., Tile], *operands: Tile) -> Tile:
    lanes = ISA.lanes * 4 // tiles.bytes_of(operands[0].dtype)
    registers = (tiles.split(each, lanes) for each in tiles.broadcast(*operands))
    return tiles.join(list(map(function, *registers)))


def pause() -> None:
    """Tell the core that this thread is spinning, so that its sibling gets the time."""
    if platform.machine() == "x86_64":
        tiles.call("llvm.x86.sse2.pause", ir.VoidType())


def fma(left: Operand, right: Operand, addend: Operand) -> Tile:
    return tiles.intrinsic("fma" if IS_MODERN else "fmuladd", left, right, addend)


def add_outer(
    sums: Tile, column: Pointer, stride: Operand, row: Tile, multiply_add: Callable[..., Tile] = fma
) -> Tile:
    """Add the outer product of a column in memory and a row to `sums`.

    Each number is read just before its use. If all came first, LLVM would keep each in a register
    of its own, and move sums to the stack, which halves the speed.
    """
    rows = (Tile([part], sums.dtype) for part in sums.parts)
    added = [multiply_add(row, column[stride * index], each) for index, each in enumerate(rows)]
    return Tile([each.parts[0] for each in added], sums.dtype)
