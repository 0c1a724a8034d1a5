"""Read adapters: PEFT's LoRA and prompt tuning, and zipped soft prompts. Nothing is unpickled."""

import io
import json
import math
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from tokenwire_backends.errors import LoadError, first_line

_LORA_KEY = re.compile(r"base_model\.model\.(.+)\.lora_A\.weight")
# With these, PEFT leaves the base weights as they are. PiSSA, OLoRA and others subtract from them.
_SAFE_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")

# Every variant of PEFT's is off unless its key is set, so a key that is not listed must be unset.
_COMMON_KEYS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision"),
}
_KNOWN_KEYS = {
    "LORA": {
        # These are applied.
        *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"),
        # These choose what is trained. The tensors show that, and one that is no LoRA is refused.
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
        "ensure_weight_tying",
        # These matter only to training or to merging.
        *("lora_dropout", "fan_in_fan_out", "runtime_config"),
        # These tune an initialisation or a variant that another key must turn on.
        *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
        *("megatron_core", "qalora_group_size"),
    },
    "PROMPT_TUNING": {
        # The tensor's shape shows these.
        *("num_virtual_tokens", "token_dim", "num_transformer_submodules"),
        # These describe the base model, or how training began.
        *("num_attention_heads", "num_layers", "prompt_tuning_init", "prompt_tuning_init_text"),
        *("tokenizer_name_or_path", "tokenizer_kwargs"),
    },
}


@dataclass(frozen=True)
class Adapter:
    soft_prompt: torch.Tensor | None = None  # Its shape is [token, hidden].
    # Each layer's name maps to `(down, up)`, and its output gains `input @ down.T @ up.T`.
    lora: dict[str, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)


def read_adapter(name: str, location: str) -> Adapter:
    path = Path(location)
    try:
        if path.is_file():
            return _zipped_soft_prompt(path)
        config = json.loads((path / "adapter_config.json").read_bytes())
        if not (path / "adapter_model.safetensors").exists():
            raise ValueError("it has no adapter_model.safetensors, and pickles are not loaded")
        tensors = load_file(path / "adapter_model.safetensors")
        _check_keys(config)
        if config["peft_type"] == "LORA":
            adapter = Adapter(lora=_take_lora(config, tensors))
        else:
            adapter = Adapter(soft_prompt=tensors.pop("prompt_embeddings"))
        if tensors:
            raise ValueError(f"it holds {min(tensors)}, which is no linear layer's LoRA or prompt")
        return adapter
    except Exception as error:
        hint = "give a PEFT folder of LoRA or prompt tuning, or a soft prompt's zip"
        raise LoadError(f"cannot load the adapter {name} ({first_line(error)}); {hint}") from error


def _zipped_soft_prompt(path: Path) -> Adapter:
    with zipfile.ZipFile(path) as archive:
        array = np.load(io.BytesIO(archive.read("tensor.npy")), allow_pickle=False)
    if array.dtype.kind == "V" and array.itemsize == 2:
        # NumPy has no bfloat16 and saves it as raw pairs of bytes.
        return Adapter(torch.from_numpy(array.view(np.int16)).view(torch.bfloat16))
    return Adapter(torch.from_numpy(array))


def _check_keys(config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type")) not in _KNOWN_KEYS:
        raise ValueError(f"its type is {kind}")
    for key in sorted(config.keys() - _COMMON_KEYS - _KNOWN_KEYS[kind]):
        if config[key]:
            raise ValueError(f"it sets {key}, which is not applied")
    if str(start := config.get("init_lora_weights")).lower() not in _SAFE_INITS:
        raise ValueError(f"its init_lora_weights is {start}, which may rewrite the base weights")


def _take_lora(
    config: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Remove each layer's pair from `tensors`, and return them with their scale applied."""
    layers = {}
    for match in filter(None, map(_LORA_KEY.fullmatch, list(tensors))):
        layer = match[1]
        down, up = tensors.pop(match[0]), tensors.pop(match[0].replace(".lora_A.", ".lora_B."))
        rank = _for_layer(layer, config.get("rank_pattern"), config["r"])
        if rank != len(down):
            raise ValueError(f"its r is {rank}, but {layer} has rank {len(down)}")
        alpha = _for_layer(layer, config.get("alpha_pattern"), config["lora_alpha"])
        divisor = math.sqrt(rank) if config.get("use_rslora") else rank
        layers[layer] = down, up.float() * alpha / divisor
    if not (layers or tensors):
        raise ValueError("it holds no tensors")
    return layers


def _for_layer(layer: str, patterns: dict[str, float] | None, default: float) -> float:
    """Return the value of the first pattern that matches the end of a layer's name."""
    items = (patterns or {}).items()
    return next((each for key, each in items if re.fullmatch(rf"(.*\.)?({key})", layer)), default)
