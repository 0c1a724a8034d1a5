"""GGUF files on the CPU's kernels. Only the process that traces a model imports torch."""
