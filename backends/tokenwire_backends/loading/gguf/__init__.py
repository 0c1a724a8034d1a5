"""Read GGUF files, with neither llama.cpp nor torch."""
