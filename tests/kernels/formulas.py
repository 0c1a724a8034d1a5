"""Attention by its formula, in float64."""

import torch

SCALE = 0.2


def attention(queries, keys, values, window=None, soft_cap=None, sinks=None, chunk=None, blocks=()):
    """The tensors are [token, head, size]."""
    length, group = len(queries), queries.shape[1] // keys.shape[1]
    keys, values = (each.double().repeat_interleave(group, dim=1) for each in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) * SCALE
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    age = torch.arange(length)[:, None] - torch.arange(length)
    chunks, visible = torch.arange(length) // (chunk or length), age >= 0
    for block in blocks:
        visible[block.start : block.stop, block.start : block.stop] = True
    weights = scores.exp() * (
        visible & (age.abs() < (window or length)) & (chunks[:, None] == chunks)
    )
    totals = weights.sum(2, keepdim=True) + (
        0 if sinks is None else sinks.double().exp()[:, None, None]
    )
    return torch.einsum("hqk,khd->qhd", weights / totals, values)
