"""Keep rotary embeddings from following the longest sequence in a batch.

LongRoPE and dynamic RoPE do that, so an answer would depend on its neighbours.
"""

from typing import Any


def settle_long_rope(config: Any, context_length: int | None) -> int | None:
    """Choose LongRoPE's factors before the model is made. Return the short window if chosen."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return None
    short_window: int = rope["original_max_position_embeddings"]
    if (context_length or 0) <= short_window:
        return short_window
    rope["short_factor"] = rope["long_factor"]
    return None


def freeze_rope(model: Any) -> None:
    """Keep the frequencies that the model starts with, which hold for all of its window."""
    for module in model.modules():
        if getattr(module, "rope_type", None) in ("longrope", "dynamic"):
            module.rope_type = "default"
