"""Sliding-window attention, which ExLlamaV2 leaves out on some models and miscuts on others."""

import logging
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from exllamav2 import attn

log = logging.getLogger(__name__)

_MASKED = torch.finfo(torch.float16).min


def longest_context(config: Any, text_config: Any) -> int:
    """Return the longest context that ExLlamaV2's `config` computes rightly.

    On Mistral, Phi-3 and others it attends to all positions, which is right only within the window.
    """
    # A key of config.json that the architecture does not declare is one that it ignores.
    window = hasattr(type(text_config), "sliding_window") and text_config.sliding_window
    kinds = getattr(text_config, "layer_types", None) or ["sliding_attention"]
    is_ignored = "sliding_attention" in kinds and not config.arch.lm.alternating_swa
    if not (window and is_ignored and window < config.max_seq_len):
        return int(config.max_seq_len)
    log.warning("ExLlamaV2 ignores this model's sliding window, so a context ends at %d", window)
    return int(window)


def mask_windows(model: Any) -> None:
    """Give each query a window of its own where flash-attn does not.

    The library keeps only the last query's window of keys, for all the queries of a chunk.
    """
    if attn.has_flash_attn and not model.config.no_flash_attn:
        return
    for module in model.modules:
        layer = getattr(module, "attn", module)  # A parallel decoder holds its attention.
        if window := getattr(layer, "sliding_window", 0):
            layer.sliding_window = 0
            layer._attn_torch = partial(_attend_in_window, layer._attn_torch, window)


def _attend_in_window(
    attend: Callable[..., torch.Tensor],
    window: int,
    batch: int,
    length: int,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    _: Any,
    *others: Any,
) -> torch.Tensor:
    """The states' shape is [batch, position, head, size], and the queries' positions come last."""
    seen = min(keys.shape[1], window + length - 1)
    positions = torch.arange(seen, device=keys.device)
    distances = positions[-length:, None] - positions
    mask = ((distances < 0) | (distances >= window)).half() * _MASKED
    masks = SimpleNamespace(block_diag_layers=(), get_attn_mask=lambda _: mask)
    return attend(batch, length, queries, keys[:, -seen:], values[:, -seen:], masks, *others)
