"""The `rope_parameters` that rotate as llama.cpp does for a GGUF header."""

import math
from typing import Any

import numpy as np

from tokenwire_backends.transformers.gguf.header import Header

# This tensor divides the frequencies. No configuration can hold it, so the loader applies it.
DIVISORS = "rope_freqs.weight"
LONG_ROPE = {
    "short_factor": "rope_factors_short.weight",
    "long_factor": "rope_factors_long.weight",
}


def scaled_rope(header: Header) -> dict[str, Any]:
    """Return plain, linear or YaRN parameters.

    llama.cpp takes the defaults for YaRN's finer settings, even if the file has its own.
    """
    header.expect("rope.scaling.type", "linear", "none", "yarn")
    header.expect("rope.scaling.attn_factor", 1)
    kind, factor = header.get("rope.scaling.type", "linear"), _factor(header)
    if kind == "none" or factor == 1:
        return plain_rope(header)
    rope = plain_rope(header) | {"rope_type": kind, "factor": factor}
    return rope | original_window(header) if kind == "yarn" else rope


def plain_rope(header: Header, key: str = "rope.freq_base") -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": header.get(key, 10_000.0)}


def long_rope(header: Header) -> dict[str, Any]:
    header.expect("rope.scaling.type", "longrope", "linear", "none")
    header.require("rope.scaling.factor", _factor(header) == 1)
    window = original_window(header)
    rope = {
        "rope_type": "longrope",
        "factor": header.get("context_length") / window["original_max_position_embeddings"],
        "attention_factor": header.get("rope.scaling.attn_factor", 1.0),
    }
    for key, name in LONG_ROPE.items():
        if (tensor := header.tensors.get(name)) is None or tensor.type_id != 0:
            raise NotImplementedError(f"it lacks the tensor {name} in float32")
        rope[key] = tensor.read(range(1)).view(np.float32)[0].tolist()
    return plain_rope(header) | window | rope


def original_window(header: Header) -> dict[str, Any]:
    length = header.get("rope.scaling.original_context_length", 0) or header.get("context_length")
    return {"original_max_position_embeddings": length}


def rotated_share(header: Header, head_size: int) -> dict[str, Any]:
    share = header.get("rope.dimension_count", head_size) / head_size
    # The library rounds its product with the head's size down, so the share must not fall short.
    return {"partial_rotary_factor": share if share == 1 else math.nextafter(share, 1)}


def _factor(header: Header) -> float:
    return float(header.get("rope.scaling.factor", header.get("rope.scale_linear", 0)) or 1)
