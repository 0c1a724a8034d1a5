"""Postprocessing turns tokens into deltas: detokenize, parse, match stop strings, buffer."""
