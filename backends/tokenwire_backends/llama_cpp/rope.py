"""What the scaling of a GGUF model's rotary embedding means for its context."""

from collections.abc import Mapping
from typing import Any

from tokenwire_backends.llama_cpp.bindings import Model
from tokenwire_backends.llama_cpp.library import api

# llama.cpp reads the original window of these only to choose between LongRoPE's factors.
_WITH_LONG_ROPE = ("phi3", "phimoe", "minicpm", "minicpm3")


def scaled_window(model: Model, arguments: Mapping[str, Any]) -> int:
    """Return the model's window, as YaRN lifts it in the file or in the context's `arguments`."""
    unset = api.LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED
    kind = arguments.get("rope_scaling_type", unset)
    in_file = kind == unset and _scaling(model, "type") == "yarn"
    if not (in_file or kind == api.LLAMA_ROPE_SCALING_TYPE_YARN):
        return model.window
    scale = arguments.get("rope_freq_scale")
    factor = 1 / scale if scale else float(_scaling(model, "factor") or 1)
    original = arguments.get("yarn_orig_ctx") or _original_window(model)
    return max(model.window, round(original * factor))


def keeps_short_factors(model: Model, context_length: int | None) -> bool:
    """Tell whether the model has LongRoPE, and the context ends within its short window."""
    has_long_rope = model.architecture in _WITH_LONG_ROPE and _scaling(model, "type") != "yarn"
    return has_long_rope and (context_length or model.window) <= _original_window(model)


def _original_window(model: Model) -> int:
    return int(_scaling(model, "original_context_length") or model.window)


def _scaling(model: Model, key: str) -> str | None:
    return model.metadata(f"{model.architecture}.rope.scaling.{key}")
