"""Read the `mtp.*` weights of a checkpoint, which the library drops."""

import re
from typing import Any

import torch
from safetensors import safe_open
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.transformers.prediction import add_join, layer_config

_PREFIX = re.compile(r"^(model\.)?mtp\.(?!layers\.[1-9])")
_JOIN = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}


def read_weights(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """Return the mapped weights of the first prediction layer, or none if it is of another kind."""
    weights: dict[str, torch.Tensor] = {}
    for path in (each for each in checkpoint.weights if each.suffix == ".safetensors"):
        with safe_open(path, "pt") as file:
            names = filter(_PREFIX.match, file.keys())
            weights |= {_PREFIX.sub("", name): file.get_tensor(name) for name in names}
    return weights if all(f"{name}.weight" in weights for name in _JOIN) else {}


def load_layer(weights: dict[str, torch.Tensor], model: Any) -> Any:
    """Raise unless the weights are exactly those of one layer of the model."""
    config, weights = layer_config(model.config), dict(weights)
    join = {f"{ours}.weight": weights.pop(f"{name}.weight") for name, ours in _JOIN.items()}
    state = {f"model.{name}": each for name, each in weights.items()}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        state[name] = torch.zeros(1, config.hidden_size)
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    layer, report = kind.from_pretrained(
        None, config=config, state_dict=state, dtype=model.dtype, output_loading_info=True
    )
    if wrong := min({*report["missing_keys"], *report["unexpected_keys"]}, default=None):
        raise ValueError(f"its weights differ from a plain layer's in {wrong}")
    add_join(layer).to(model.dtype).load_state_dict(join)
    return layer.eval().requires_grad_(False)
