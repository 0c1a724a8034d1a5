"""Decoder-only models on transformers, on a CPU or CUDA."""

import os

# torch's idle threads would spin for milliseconds, on the cores that our kernels need next.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
