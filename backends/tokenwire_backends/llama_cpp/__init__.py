"""GGUF models on llama.cpp, through the low-level bindings of llama-cpp-python."""

import os

# OpenMP reads this as it loads. By default a thread spins for milliseconds at each of a step's
# hundreds of barriers, so that one busy process beside the engine makes a step 30 times as long.
os.environ.setdefault("GOMP_SPINCOUNT", "4000")
