"""Make multi-head latent attention (MLA) cache its latent, as one KV head that all heads share.

The library gives each head a key and a value by multiplying the latent by `kv_b_proj`. That product
is linear, so it can be absorbed: its part for keys multiplies the queries instead, and its part for
values multiplies the output. A prefill does the same, so that a token has the bits of a decode.
"""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from tokenwire_backends.transformers.attention import AttentionInputs

_PARTS = ("expand_kv", "kv_b_proj", "qk_nope_head_dim", "v_head_dim")


def latent_layers(model: Any) -> dict[str, Any]:
    """Return the attention modules that have a latent, by name."""
    modules = model.named_modules()
    return {name: each for name, each in modules if all(hasattr(each, part) for part in _PARTS)}


def head_weights(layer: Any) -> tuple[Tensor, Tensor]:
    """Return views of the weights for the queries and for the output, as [head, out, in]."""
    sizes = [layer.qk_nope_head_dim, layer.v_head_dim]
    keys, values = layer.kv_b_proj.weight.unflatten(0, (-1, sum(sizes))).split(sizes, 1)
    return keys.mT, values


def has_plain_weights(layer: Any) -> bool:
    """Tell whether `kv_b_proj` is an ordinary layer, whose weights are always on its device."""
    return type(layer.kv_b_proj) is torch.nn.Linear and not layer.kv_b_proj.weight.is_meta


def absorb_up_projections(layers: dict[str, Any], loras: Collection[str], undo: ExitStack) -> None:
    """Make a packed model's layers keep their latents. `loras` names those with a LoRA."""
    for name, layer in layers.items():
        if f"{name}.kv_b_proj" in loras:
            raise NotImplementedError("a LoRA changes its kv_b_proj")
        if not (hasattr(layer, "head_products") or has_plain_weights(layer)):
            raise NotImplementedError("its kv_b_proj is stored quantized, or may be offloaded")
        if layer.kv_b_proj.bias is not None:
            raise NotImplementedError("its kv_b_proj has a bias")
        for attribute, value in {"expand_kv": _keep_latent, "is_absorbed": True}.items():
            setattr(layer, attribute, value)
            undo.callback(delattr, layer, attribute)


def attend_to_latent(
    layer: Any, attend: Callable[[AttentionInputs], Tensor], inputs: AttentionInputs
) -> Tensor:
    """Take each head's query to the latent's space, and bring its output back."""
    plain, rotary = inputs.queries.tensor_split([layer.qk_nope_head_dim], -1)
    queries = torch.cat([_by_head(layer, 0, plain), rotary], -1)
    return _by_head(layer, 1, attend(inputs._replace(queries=queries)))


def _keep_latent(latent: Tensor, rotary_key: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([latent, rotary_key], -1), latent


def _by_head(layer: Any, part: int, inputs: Tensor) -> Tensor:
    """Multiply [token, head, in] by one of the `head_weights`, which a CPU has packed."""
    products: list[Callable[[Tensor], Tensor]] = getattr(layer, "head_products", [])
    if products:
        return products[part](inputs)
    return (inputs.transpose(0, 1) @ head_weights(layer)[part].mT).transpose(0, 1)
