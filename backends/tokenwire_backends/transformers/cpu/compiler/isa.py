"""All that differs from one instruction set to another."""

import ctypes
import os
import platform
import sys
from collections.abc import Callable, Sequence
from functools import partial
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


def _dot4_in_pairs(to_pairs: str, to_quads: str, sums: Tile, weights: Tile, inputs: Tile) -> Tile:
    """Add in pairs first. Those saturate at 16 bits, which the format of the inputs rules out."""
    ones = constant([1] * 2 * sums.width, "int16")
    pairs = _call(to_pairs, ones, bits_as(weights, "int8"), bits_as(inputs, "int8"))
    return sums + _call(to_quads, sums, pairs, tiles.full(len(sums.parts), ones.width, ones))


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
_dot4_avx2 = partial(_dot4_in_pairs, "x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd")
_dot4_avx512 = partial(_dot4_in_pairs, "x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512")
INSTRUCTION_SETS = (
    InstructionSet("avx512-vnni", f"{_AVX512} avx512vnni", 16, 64, 128, _dot4_vnni),
    InstructionSet("avx512", _AVX512, 16, 64, 128, _dot4_avx512),
    InstructionSet("avx-vnni", f"{_AVX2} avxvnni", 8, 16, 128, _dot4_vnni),
    InstructionSet("avx2", _AVX2, 8, 16, 128, _dot4_avx2),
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
# An x86 CPU from before AVX2 has neither fused multiply-add nor conversions of float16.
IS_MODERN = bool(ISA.features) or platform.machine() != "x86_64"


def dot4(weights: Tile, inputs: Tile, sums: Tile) -> Tile:
    """Add to each sum the dot product of the four bytes of its weight and of its input."""
    registers = (tiles.split(each, ISA.lanes) for each in tiles.broadcast(sums, weights, inputs))
    return tiles.join(list(map(ISA.dot4, *registers)))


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
