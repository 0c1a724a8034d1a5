"""Fetch scattered memory at an even pace, from within loops that compute on other memory.

A plan is a list of pieces, each as long as a panel, and how far through it a step moves.
"""

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.isa import PANEL
from tokenwire_backends.transformers.cpu.compiler.tiles import Pointer
from tokenwire_backends.transformers.cpu.kernels.launch import jit

# These index a plan's 64-bit words. The first two count pieces, in fixed point.
_DONE, _PACE, _PIECES = 0, 1, 2
_FRACTION_BITS = 16


@jit
def plan_blocks(
    plan: Pointer, table: Pointer, blocks: int, stride: int, start: int, size: int, steps: int
) -> None:
    """Plan to fetch `size` elements from `start` of each block, in this many steps."""
    count = 0
    for block in range(blocks):
        first = table[block] * stride + start
        for piece in range(first, first + size, PANEL):
            plan[_PIECES + count] = piece
            count += 1
    plan[_DONE], plan[_PACE] = 0, (count << _FRACTION_BITS) // steps


def fetch(pool: Pointer, plan: Pointer) -> None:
    """Take one step. Twice the planned steps do no harm, since a prefetch cannot fault."""
    done = plan[_DONE]
    plan[_DONE] = done + plan[_PACE]
    tl.prefetch(pool + plan[(done >> _FRACTION_BITS) + _PIECES], PANEL)
