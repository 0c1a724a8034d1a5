"""Quantized safetensors checkpoints, whose weights the CPU's kernels take as they are."""
