"""From Python to machine code, through Numba and llvmlite."""
