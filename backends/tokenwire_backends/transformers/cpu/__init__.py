"""The compiled path on a CPU: C++ kernels, and a step generated from the model's own code."""
