"""The compiled path on a CPU: kernels in Python, and a step traced from the model's own code."""
