"""A hybrid and a sliding-window model of about 130M random weights, with SmolLM2's tokenizer."""

import shutil
from pathlib import Path
from typing import Any

from tools.artifacts import convert_to_gguf, hub_tokenizer
from tools.workspace import CACHE, say

_COMMON: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 2304,
    "num_hidden_layers": 12,
    "head_dim": 256,
    "max_position_embeddings": 32_768,
    "tie_word_embeddings": True,
    "vocab_size": 49_152,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# The heads, the window and the mix of layers follow Qwen 3.5 0.8B and Gemma 3 1B.
SHAPES: dict[str, dict[str, Any]] = {
    "hybrid": {
        "model_type": "qwen3_5_text",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "sliding-window": {
        "model_type": "gemma3_text",
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "sliding_window": 512,
    },
}


def random_model(kind: str) -> tuple[Path, Path]:
    """Return the model's folder and its Q8_0 conversion, which are made once."""
    folder = CACHE / "models" / f"random-{kind}"
    gguf = folder.with_name(f"{folder.name}-q8_0.gguf")
    if not gguf.exists():
        say(f"Making {folder.name} (about a minute, once)")
        _save(kind, folder)
        # The converter would look for the layer with which Qwen 3.5 drafts tokens.
        convert_to_gguf(folder, gguf, "q8_0", *["--no-mtp"] * (kind == "hybrid"))
    return folder, gguf


def _save(kind: str, folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**_COMMON | SHAPES[kind])
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hub_tokenizer() / name, folder / name)
