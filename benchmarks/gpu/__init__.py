"""Measure an 8B-shaped model on a GPU, beside other servers and the memory-bandwidth limit."""
