"""Embedding models and rerankers on transformers."""
