"""Decoder-only models on transformers, on a CPU or CUDA."""

import os

# torch's idle threads would spin for milliseconds, on the cores that our kernels need next.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
# One text is tokenized at a time, so the library's thread pool would only crowd the engine's.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
