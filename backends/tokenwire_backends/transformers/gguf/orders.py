"""The orders that undo what llama.cpp's converter did to the rows and columns of tensors."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Order: TypeAlias = NDArray[np.int64]


class Orders(NamedTuple):
    """The keys are kinds of tensors, such as `attn_q`. A bias follows its weight's rows."""

    rows: Mapping[str, Order] = {}  # The model's row `n` is the file's row `order[n]`.
    columns: Mapping[str, Order] = {}  # The file's column `n` is the model's column `order[n]`.


def unchanged(_: Any) -> Orders:
    return Orders()


def rotated_pairs(config: Any) -> Orders:
    """llama.cpp rotates neighbouring features of a head, where the library rotates its halves."""
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}
    return Orders({kind: _swapped(n, config.head_dim // 2, 2, 1) for kind, n in heads.items()})


def interleaved_experts(config: Any) -> Orders:
    """The library's gpt-oss alternates between a gate's row and an up projection's."""
    return Orders({"ffn_gate_up_exps": _swapped(1, 2, config.intermediate_size, 1)})


def tiled_value_heads(config: Any) -> Orders:
    """The library keeps the value heads of one key head together, and llama.cpp deals them out."""
    keys, size = config.linear_num_key_heads, config.linear_value_head_dim
    if (repeats := config.linear_num_value_heads // keys) == 1:
        return Orders()
    features, first = _swapped(1, repeats, keys, size), 2 * keys * config.linear_key_head_dim
    mixed = np.concatenate([np.arange(first), first + features])
    heads = _swapped(1, repeats, keys, 1)
    rows = dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), heads)
    rows |= {"attn_qkv": mixed, "ssm_conv1d": mixed, "attn_gate": features}
    return Orders(rows, {"ssm_out": _swapped(1, keys, repeats, size)})


def _swapped(outer: int, first: int, second: int, inner: int) -> Order:
    """Return the indices of an array of this shape, with its two middle axes exchanged."""
    indices = np.arange(outer * first * second * inner, dtype=np.int64)
    return indices.reshape(outer, first, second, inner).swapaxes(1, 2).ravel()
