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


@jit
def take_steps(plan: Pointer, steps: int) -> tuple[int, int]:
    """Return the progress before these steps, and what each of them adds to it."""
    done, pace = plan[_DONE], plan[_PACE]
    plan[_DONE] = done + steps * pace
    return done, pace


def fetch(pool: Pointer, plan: Pointer, done: int) -> None:
    """Fetch one piece. Twice the planned steps do no harm, since a prefetch cannot fault."""
    tl.prefetch_each(pool, plan[(done >> _FRACTION_BITS) + _PIECES], PANEL)
