"""Continuous batching, the prefix cache, sampling and speculation, shared by the engines."""
