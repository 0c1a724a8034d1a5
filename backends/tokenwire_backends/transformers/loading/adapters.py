"""A model's LoRAs and soft prompts, checked against it and placed on its device."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading.adapter_files import Adapter, read_adapter
from tokenwire_backends.transformers.batch import Adapters, Lora
from tokenwire_backends.transformers.loading.model_class import tower_prefixes


def load_adapters(model: Any, paths: Mapping[str, str], device: torch.device) -> Adapters:
    adapters = {
        name: _fitted(model, name, read_adapter(name, path)) for name, path in paths.items()
    }
    loras = {name: each.lora for name, each in adapters.items() if each.soft_prompt is None}

    def joined(layer: str) -> Lora:
        downs, ups = zip(*(each[layer] for each in loras.values() if layer in each), strict=True)
        ranks = (len(each[layer][0]) if layer in each else 0 for each in loras.values())
        down, up = (
            each.to(device, model.dtype).contiguous()
            for each in (torch.cat(downs), torch.cat(ups, 1).T)
        )
        return Lora(down, up, [0, *accumulate(ranks)])

    return Adapters(
        {name: number for number, name in enumerate(loras)},
        {layer: joined(layer) for layer in sorted(set().union(*loras.values()))},
        {
            name: each.soft_prompt.to(device, model.dtype)
            for name, each in adapters.items()
            if each.soft_prompt is not None
        },
    )


def _fitted(model: Any, name: str, adapter: Adapter) -> Adapter:
    """Check that the adapter fits this model, and give its layers the model's names."""

    def mismatch(what: str) -> LoadError:
        return LoadError(f"the adapter {name} {what}; give one that was trained on this model")

    if (prompt := adapter.soft_prompt) is not None:
        width = model.get_input_embeddings().weight.shape[1]
        if prompt.dim() != 2 or prompt.shape[1] != width:
            raise mismatch(f"has shape {list(prompt.shape)}, not [tokens, {width}]")
        return adapter
    layers = dict(model.named_modules())
    names = {module: name for name, module in layers.items()}
    inside = names.get(model.get_decoder(), "")
    # An adapter may have been trained on the text model alone, where its layers lie less deep.
    lora = {
        layer if layer in layers else f"{inside}.{layer.removeprefix('model.')}": weights
        for layer, weights in adapter.lora.items()
    }
    vision = tower_prefixes(model, "vision_config")
    for given, (layer, (down, up)) in zip(adapter.lora, lora.items(), strict=True):
        if _weight_shape(layers.get(layer)) != (up.shape[0], down.shape[1]):
            raise mismatch(f"does not fit the layer {given}")
        # These layers see only some of a batch's tokens, or none, or return a router's choices.
        is_output = layers[layer] is model.get_output_embeddings()
        if (
            is_output
            or hasattr(layers[layer], "top_k")
            or ".experts." in layer
            or layer.startswith(vision)
        ):
            raise LoadError(f"the adapter {name} changes {layer}; merge it into the model")
    return Adapter(lora=lora)


def _weight_shape(layer: Any) -> Sequence[int]:
    """Return a linear layer's outputs and inputs. GPT-2's have names of their own."""
    names = ("nf", "nx") if isinstance(layer, Conv1D) else ("out_features", "in_features")
    return tuple(getattr(layer, name, 0) for name in names)
