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
# These variants keep LoRA's tensors but change what they mean.
_LORA_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication")
_BASE_REWRITING_INITS = ("pissa", "olora", "corda", "loftq", "lora_ga")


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
        # Prefix tuning stores its own tensor under the same key as prompt tuning.
        match config.get("peft_type"):
            case "PROMPT_TUNING":
                return Adapter(soft_prompt=tensors["prompt_embeddings"])
            case "LORA":
                return Adapter(lora=_lora(config, tensors))
            case other:
                raise ValueError(f"its type is {other}")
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


def _lora(
    config: dict[str, Any], tensors: dict[str, torch.Tensor]
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    if variant := next(filter(config.get, _LORA_VARIANTS), None):
        raise ValueError(f"it sets {variant}")
    if str(start := config.get("init_lora_weights")).lower().startswith(_BASE_REWRITING_INITS):
        raise ValueError(f"its {start} start rewrites the base weights")
    layers = {}
    for match in filter(None, map(_LORA_KEY.fullmatch, list(tensors))):
        layer = match[1]
        down, up = tensors.pop(match[0]), tensors.pop(match[0].replace(".lora_A.", ".lora_B."))
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", layer))
        rank = math.sqrt(len(down)) if config.get("use_rslora") else len(down)
        layers[layer] = down, up.float() * next(alphas, config["lora_alpha"]) / rank
    if tensors:
        raise ValueError(f"it holds {next(iter(tensors))}, which is not a LoRA of a linear layer")
    return layers
