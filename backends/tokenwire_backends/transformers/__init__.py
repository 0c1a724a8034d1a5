"""Decoder-only models on transformers, on a CPU or CUDA."""
