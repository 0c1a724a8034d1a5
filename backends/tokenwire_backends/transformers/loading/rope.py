"""Rotary embeddings: the operator's scaling, and frequencies that no neighbour can change.

The library's LongRoPE and dynamic RoPE follow the longest sequence in a batch.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import embedding
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from tokenwire_backends.errors import LoadError, first_line
from tokenwire_backends.loading.checkpoint import rope_of

# The library takes these as arguments only where it reads the configuration itself.
ROPE_ARGUMENTS = ("max_position_embeddings", "rope_parameters", "rope_scaling")
_ROPE_TYPES = {"default", *ROPE_INIT_FUNCTIONS}
_ROPE_KEYS = {*RopeParameters.__annotations__, "type", "mscale", "mscale_all_dim", "truncate"}
_ROPE_KEYS |= {"mrope_section", "mrope_interleaved"}
# The checks at start use positions below this, however short the context is.
_MIN_POSITIONS = 1024


def apply_rope_arguments(config: Any, arguments: Mapping[str, Any]) -> None:
    """Write those of `--engine-arg` that are among `ROPE_ARGUMENTS` into the configuration."""
    text = config.get_text_config()
    for name in filter(arguments.__contains__, ROPE_ARGUMENTS):
        try:
            if name == "max_position_embeddings":
                text.max_position_embeddings = arguments[name]
                continue
            given = dict(arguments[name])
            if "type" in given:
                given.setdefault("rope_type", given["type"])
            if not (rope := rope_of(text)):
                raise ValueError("it has no rotary embedding")
            rope.update(given)
            if not given.keys() <= _ROPE_KEYS or rope["rope_type"] not in _ROPE_TYPES:
                raise ValueError("transformers does not know its type, or one of its keys")
            text.standardize_rope_params()
            text.validate_rope()
        except Exception as error:
            hint = 'give an object such as {"rope_type": "yarn", "factor": 4}'
            raise LoadError(
                f"--engine-arg {name} does not fit this model ({first_line(error)}); {hint}"
            ) from error


def short_window(config: Any) -> int | None:
    """Return the length up to which LongRoPE takes its short factors, if the model has it."""
    rope = rope_of(config.get_text_config())
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def freeze_rope(model: Any) -> None:
    """Keep the frequencies that the model starts with, which hold for all of its window."""
    for module in model.modules():
        if getattr(module, "rope_type", None) in ("longrope", "dynamic"):
            module.rope_type = "default"


def tabulate_long_rope(model: Any, window: int, context_length: int, device: torch.device) -> None:
    """Let each token choose its factors: position `window + n` is position n with the long ones."""
    modules = model.named_modules()
    names = [name for name, module in modules if getattr(module, "rope_type", None) == "longrope"]
    if not names:
        hint = f"use --context-length {window}"
        raise LoadError(f"this model's own code cannot batch beyond its short window; {hint}")
    like = torch.empty(0, dtype=model.dtype, device=device)
    lengths = (window, max(context_length, _MIN_POSITIONS))
    for name in names:
        rotary = model.get_submodule(name)
        with torch.no_grad():
            parts = [rotary(like, torch.arange(n, device=device)[None]) for n in lengths]
        cos, sin = (torch.cat(each, dim=1)[0] for each in zip(*parts, strict=True))
        model.set_submodule(name, _RotaryTable(cos, sin))


class _RotaryTable(torch.nn.Module):
    def __init__(self, cos: torch.Tensor, sin: torch.Tensor) -> None:
        super().__init__()
        self._cos, self._sin = cos, sin

    def forward(self, _: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return embedding(position_ids, self._cos), embedding(position_ids, self._sin)
