"""Real architectures with random weights, for kinds of model that have no small checkpoint.

Their routers spread tokens evenly, so a batch shares few experts.
"""

from pathlib import Path
from typing import Any

from benchmarks.isolation import in_new_process
from tools.artifacts import hub_tokenizer
from tools.workspace import CACHE, say


def _shape(kind: str, layers: int, width: int, mlp: int, heads: int, kv: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp}
    return sizes | {"model_type": kind, "num_attention_heads": heads, "num_key_value_heads": kv}


SHAPES = {
    "hybrid": _shape("qwen3_5_text", 24, 1024, 3584, 8, 2)
    | {"linear_num_value_heads": 16, "vocab_size": 248_320, "tie_word_embeddings": True},
    "expert": _shape("qwen3_moe", 6, 2048, 6144, 32, 4)
    | {"head_dim": 128, "norm_topk_prob": True}
    | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "qwen3-0.6b": _shape("qwen3", 28, 1024, 3072, 16, 8)
    | {"head_dim": 128, "vocab_size": 151_936, "tie_word_embeddings": True},
    "smollm2-135m": _shape("llama", 30, 576, 1536, 9, 3) | {"tie_word_embeddings": True},
    "granite-4-h": _shape("granitemoehybrid", 32, 768, 2048, 12, 4)
    | {"layer_types": (["linear_attention"] * 7 + ["full_attention"]) * 4}
    | {"mamba_n_heads": 48, "mamba_d_head": 32, "mamba_d_state": 128, "attention_multiplier": 0.02}
    | {"num_local_experts": 0, "shared_intermediate_size": 2048},
    "lfm2": _shape("lfm2", 16, 1024, 6656, 16, 8) | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "gpt-oss": _shape("gpt_oss", 12, 512, 512, 12, 2)
    | {"num_local_experts": 32, "num_experts_per_tok": 4},
    "llama-4": _shape("llama4_text", 8, 640, 1024, 5, 1)
    | {"num_local_experts": 16, "num_experts_per_tok": 1},
}


def shape_model(name: str) -> Path:
    """Return the folder of a shape's checkpoint, which has SmolLM2's tokenizer."""
    target = CACHE / "models" / f"random-{name}"
    if not target.exists():
        say(f"Writing {target.name} (about a minute, once)")
        partial = target.with_suffix(".partial")
        in_new_process(_save, SHAPES[name], partial)
        partial.rename(target)
    return target


def _save(shape: dict[str, Any], folder: Path) -> None:
    """Save a model as checkpoints are: in bfloat16, and with the tensors of each expert apart."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(hub_tokenizer())
    tokenizer.save_pretrained(folder)
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    settings: dict[str, Any] = {**tokens, "tie_word_embeddings": False, **shape}
    config = AutoConfig.for_model(**settings)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if not config.tie_word_embeddings:
        # With the library's small embeddings, all tokens would look alike to a router.
        torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(folder, max_shard_size="1GB")
