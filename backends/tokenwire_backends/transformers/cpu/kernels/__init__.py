"""The CPU's kernels. Numba compiles the functions that are marked `kernel` or `jit`.

Any other function that they call works on tiles, and runs only while they are compiled.

A row's result has the same bits in any batch, on any number of threads and on every instruction
set with fused multiply-add, since none of these changes the order of a sum of floats.
"""
