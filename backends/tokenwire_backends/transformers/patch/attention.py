"""The attention function that a model's own code calls on a packed row."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface

from tokenwire_backends.transformers.attention import AttentionInputs
from tokenwire_backends.transformers.patch.latent import attend_to_latent

_IMPLEMENTATION, _ENCODER_IMPLEMENTATION = "tokenwire_packed", "tokenwire_packed_encoder"
_SLIDING_KINDS = {"sliding_attention", "hybrid_sliding"}
_KINDS = {"full_attention", "chunked_attention", *_SLIDING_KINDS}
_KINDS |= {"linear_attention", "conv", "hybrid", "moe", "mlp"}
# These arguments change nothing here. The window comes from the configuration, as the mask's does.
_HARMLESS_ARGUMENTS = {
    *("dropout", "sliding_window", "position_ids", "cache_position", "packed_positions"),
    *("use_cache", "return_dict", "logits_to_keep", "deterministic"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


def replace_attention(model: Any, undo: ExitStack) -> None:
    """Make the model call the `packed_attend` that its `forward` is given.

    Raise for what packing would get wrong only on a long sequence, where the startup check would
    not see it.
    """
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    if unknown := set(kinds or ()) - _KINDS:
        raise NotImplementedError(f"it has layers of the kind {min(unknown)}")
    window = getattr(config, "sliding_window", None) or None
    chunk = getattr(config, "attention_chunk_size", None) or None
    # Each module is told its own layer's limits, so that layers of one kind look the same.
    for module in model.modules():
        if not (kinds and (window or chunk)):
            module.packed_window, module.packed_chunk = window, chunk
        elif (index := getattr(module, "layer_idx", None)) in range(len(kinds)):
            module.packed_window = window if kinds[index] in _SLIDING_KINDS else None
            module.packed_chunk = chunk if kinds[index] == "chunked_attention" else None
        if getattr(module, "attn_temperature_tuning", False):
            undo.enter_context(module.register_forward_pre_hook(_give_positions, with_kwargs=True))
    undo.callback(_set_implementation, model, model.config._attn_implementation)
    _trust_padding(model)
    _set_implementation(model, _IMPLEMENTATION)


def replace_encoder_attention(model: Any, undo: ExitStack) -> None:
    undo.callback(model.set_attn_implementation, model.config._attn_implementation)
    model.set_attn_implementation(_ENCODER_IMPLEMENTATION)
    _trust_padding(model)


def _trust_padding(model: Any) -> None:
    """Turn off the search for padding. A packed row has none, and a trace cannot branch."""
    for module in model.modules():
        if hasattr(module, "warn_if_padding_and_no_attention_mask"):
            module.warn_if_padding_and_no_attention_mask = lambda *_: None


def _set_implementation(model: Any, name: str) -> None:
    """Set the attention of all but a vision tower."""
    parts = [key for key in model.config.sub_configs if key != "vision_config"]
    model.set_attn_implementation(dict.fromkeys(["", *parts], name))


def _packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    packed_attend: Callable[[AttentionInputs], torch.Tensor],
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    is_causal: bool | None = None,
    is_encoder: bool = False,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Call the `packed_attend` that comes down from `forward`, and refuse what it would ignore."""
    if attention_mask is not None or (is_causal is False and not is_encoder):
        raise NotImplementedError("it has its own attention mask")
    for name, argument in others.items():
        if argument is not None and name not in _HARMLESS_ARGUMENTS:
            raise NotImplementedError(f"its attention takes the unknown argument {name}")
    # An encoder's window is the one that FlashAttention would get, and reaches as far on each side.
    window = others.get("sliding_window") if is_encoder else module.packed_window
    chunk = None if is_encoder else module.packed_chunk
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    inputs = AttentionInputs(query, key, value, scale, window, softcap, s_aux, chunk)
    if getattr(module, "is_absorbed", False):
        return attend_to_latent(module, packed_attend, inputs)[None], None
    return packed_attend(inputs)[None], None


AttentionInterface.register(_IMPLEMENTATION, _packed_attention)
AttentionInterface.register(_ENCODER_IMPLEMENTATION, partial(_packed_attention, is_encoder=True))


class _PastLengths:
    """A cache for a layer that finds a token's position as its index plus the cache's length.

    Llama 4 tunes its attention's temperature by such positions. On a packed row, each token needs
    a length of its own.
    """

    def __init__(self, positions: torch.Tensor) -> None:
        self._lengths = positions - torch.arange(len(positions), device=positions.device)

    def get_seq_length(self, _: int) -> torch.Tensor:
        return self._lengths

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        return keys, values


def _give_positions(_: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return arguments, {**keywords, "cache": _PastLengths(keywords["packed_positions"][0])}
