"""Tiny models with the traits of the published GGUF files of each architecture."""

import json
import shutil
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.gguf_files import finish
from tests.support.tiny_models import VOCAB_SIZE
from tools.artifacts import quantize_gguf


class Variant(NamedTuple):
    architecture: str
    model_type: str
    settings: dict
    flags: dict = {}  # These are the converter's.  # noqa: RUF012


def _rope(kind="default", theta=50_000.0, **others):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **others}}


def _layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


def _long_rope(pairs, window, **others):
    short, long = ([1 + step * n for n in range(pairs)] for step in (0.05, 0.7))
    original = {"original_max_position_embeddings": window}
    return original | _rope("longrope", short_factor=short, long_factor=long, **original, **others)


_FULL, _SLIDING, _RECURRENT = "full_attention", "sliding_attention", "linear_attention"
# The rows of most matrices are whole blocks of the K formats.
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,
    "tie_word_embeddings": False,
    **_rope(),
}
_TIED, _WIDE_HEADS = {"tie_word_embeddings": True}, {"head_dim": 128}
_WINDOW = {"original_max_position_embeddings": 64}
_YARN = _rope("yarn", factor=4.0, **_WINDOW)
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 256}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 96}
_QWEN_35 = {
    **_layers(_RECURRENT, _RECURRENT, _FULL),
    **_rope(partial_rotary_factor=0.25, mrope_section=[6, 5, 5], mrope_interleaved=True),
    **_WIDE_HEADS,
    "rms_norm_eps": 1e-6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


def _gemma(full, local_theta=10_000.0):
    kinds = {_FULL: full, _SLIDING: _rope(theta=local_theta)}
    ropes = {kind: rope["rope_parameters"] for kind, rope in kinds.items()}
    return _TIED | {"rope_parameters": ropes, "sliding_window": 12, "head_dim": 32}


_GEMMA_4 = _gemma(_rope("proportional", partial_rotary_factor=0.25), local_theta=3000.0) | {
    "global_head_dim": 64,
    "final_logit_softcapping": 8.0,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_LFM_2 = _layers("conv", _FULL, "conv") | _TIED | {"norm_eps": 1e-3}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.09,
    "logits_scaling": 1.5,
}
_GRANITE_4 = _GRANITE | {
    **_layers(_RECURRENT, _FULL, _RECURRENT),
    **_TIED,
    "position_embedding_type": "nope",
    "mamba_n_heads": 16,
    "mamba_d_head": 32,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
_DENSE_GRANITE_4 = _GRANITE_4 | {
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 512,
}
VARIANTS = {
    "llama-2": Variant("llama", "llama", {"num_key_value_heads": 4} | _rope(theta=10_000.0)),
    "llama-3": Variant(
        "llama",
        "llama",
        _TIED | _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_WINDOW),
    ),
    "llama-fused-biases": Variant(
        "llama",
        "llama",
        {"attention_bias": True, "mlp_bias": True} | _rope("linear", factor=2.0),
        {"fuse_qkv": True},
    ),
    "mistral-nemo": Variant("llama", "mistral", _WIDE_HEADS | {"sliding_window": None}),
    "mixtral": Variant("llama", "mixtral", _LOCAL_EXPERTS),
    "ministral-3": Variant(
        "mistral3",
        "ministral3",
        _WIDE_HEADS
        | _rope(
            "yarn",
            factor=16.0,
            original_max_position_embeddings=16,
            beta_fast=2.0,
            beta_slow=0.25,
            mscale=1.0,
            mscale_all_dim=0.5,
            llama_4_scaling_beta=0.3,
        ),
    ),
    "smollm3": Variant("smollm3", "smollm3", _TIED | {"num_hidden_layers": 4}),
    "qwen2-yarn": Variant("qwen2", "qwen2", _TIED | _YARN),
    "qwen2-experts": Variant("qwen2moe", "qwen2_moe", _EXPERTS | _SHARED_EXPERT),
    "qwen3": Variant("qwen3", "qwen3", _TIED | _WIDE_HEADS),
    "qwen3-experts": Variant(
        "qwen3moe", "qwen3_moe", _EXPERTS | _WIDE_HEADS | {"norm_topk_prob": True}
    ),
    "qwen35-mtp": Variant("qwen35", "qwen3_5_text", _QWEN_35 | {"mtp_num_hidden_layers": 1}),
    "qwen35-small": Variant(
        "qwen35", "qwen3_5_text", _QWEN_35 | _TIED | {"linear_num_key_heads": 6}, {"no_mtp": True}
    ),
    "qwen35-experts": Variant(
        "qwen35moe",
        "qwen3_5_moe_text",
        _QWEN_35 | _EXPERTS | _SHARED_EXPERT,
        {"no_mtp": True, "fuse_gate_up_exps": True},
    ),
    "gemma3": Variant(
        "gemma3",
        "gemma3_text",
        _gemma(_rope("linear", factor=8.0)) | {"num_hidden_layers": 6, "query_pre_attn_scalar": 32},
    ),
    # llama.cpp knows this size by its number of layers, and scales its attention differently.
    "gemma3-27b": Variant(
        "gemma3",
        "gemma3_text",
        _gemma(_rope())
        | {"num_hidden_layers": 62, "hidden_size": 32, "intermediate_size": 32}
        | {"num_attention_heads": 2, "query_pre_attn_scalar": 16},
    ),
    "gemma4-e2b": Variant(
        "gemma4",
        "gemma4_text",
        _GEMMA_4
        | _layers(_SLIDING, _FULL, _SLIDING, _FULL)
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 64},
    ),
    "gemma4-experts": Variant(
        "gemma4",
        "gemma4_text",
        _GEMMA_4
        | _layers(_SLIDING, _FULL)
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 64, "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gpt-oss": Variant(
        "gpt-oss",
        "gpt_oss",
        _LOCAL_EXPERTS
        | _rope("yarn", factor=4.0, truncate=False, **_WINDOW)
        | {"sliding_window": 12, "head_dim": 32, "intermediate_size": 96},
    ),
    "phi3-window": Variant("phi3", "phi3", {"sliding_window": 12}),
    "phi3-short-factors": Variant("phi3", "phi3", {"num_key_value_heads": 4} | _long_rope(32, 256)),
    "phi4-long-factors": Variant(
        "phi3", "phi3", _TIED | _long_rope(24, 16, partial_rotary_factor=0.75)
    ),
    "lfm2": Variant("lfm2", "lfm2", _LFM_2),
    "lfm2-experts": Variant("lfm2moe", "lfm2_moe", _LFM_2 | _EXPERTS | {"num_dense_layers": 1}),
    "granite-3": Variant("granite", "granite", _GRANITE),
    "granite-4-micro": Variant(
        "granite",
        "granitemoehybrid",
        _DENSE_GRANITE_4 | _layers(_FULL, _FULL) | {"position_embedding_type": "rope"},
    ),
    "granite-experts": Variant("granitemoe", "granitemoe", _GRANITE | _LOCAL_EXPERTS),
    "granite-shared-expert": Variant(
        "granitemoe",
        "granitemoeshared",
        _GRANITE | _LOCAL_EXPERTS | {"shared_intermediate_size": 96},
    ),
    "granite-4-h-micro": Variant(
        "granitehybrid", "granitemoehybrid", _DENSE_GRANITE_4 | {"mamba_n_groups": 2}
    ),
    "granite-4-h-tiny": Variant(
        "granitehybrid",
        "granitemoehybrid",
        _GRANITE_4 | _LOCAL_EXPERTS | {"shared_intermediate_size": 96},
    ),
}


def save_variant(folder, tokenizer_folder, variant):
    """Save a variant's checkpoint as its makers would."""
    settings = json.loads(json.dumps(_COMMON | variant.settings))  # The library changes its copy.
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(variant.model_type, **settings))
    _randomize(model)
    shutil.copytree(tokenizer_folder, folder)
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    if variant.model_type == "granitemoehybrid":  # The converter knows only the published names.
        names = {_FULL: "attention", _RECURRENT: "mamba"}
        config["layer_types"] = [names[kind] for kind in settings["layer_types"]]
    (folder / "config.json").write_text(json.dumps(config))
    if "mtp_num_hidden_layers" in settings:
        add_prediction_block(folder / "model.safetensors", model.config)


@torch.no_grad()
def _randomize(model):
    """Fresh norms and biases are all alike, which would hide one that is misplaced."""
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):  # A recurrent state must outlast a few tokens.
            weight.uniform_(-4, -1)
        elif weight.dim() == 1 or name.endswith("bias"):
            weight.add_(torch.randn_like(weight), alpha=0.2)
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        # Sharp attention and many layers would each magnify rounding until it hid a mistake.
        if name.endswith("q_norm.weight") and model.config.model_type == "gemma4_text":
            weight.mul_(0.2)
        if "post_" in name and model.config.num_hidden_layers > 8:
            weight.mul_(0.1).sub_(0.9)


def add_prediction_block(path, config):
    """Add the block that predicts a further token, which the library does not have."""
    weights, width = load_file(path), config.hidden_size
    last = f"layers.{config.num_hidden_layers - 1}."
    block = {name.partition(last)[2]: each for name, each in weights.items() if last in name}
    weights |= {f"mtp.layers.0.{name}": each.clone() for name, each in block.items()}
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        weights[f"mtp.{name}.weight"] = torch.zeros(width)
    save_file(weights | {"mtp.fc.weight": torch.zeros(width, 2 * width)}, path)


def quantize(path, kind):
    return quantize_gguf(path, path.with_suffix(f".{kind}.gguf"), kind)


def rewrite(path, target, keys=None, tensors=None):
    """Copy a float32 file with other keys or tensors. A value of `None` removes one."""
    import gguf

    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name not in ("general.architecture", *(keys or ())):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    for name, value in (keys or {}).items():
        if value is not None:
            kind = gguf.GGUFValueType
            writer.add_key_value(
                name, value, kind.UINT32 if type(value) is int else kind.get_type(value)
            )
    for name, values in ({t.name: t.data for t in reader.tensors} | (tensors or {})).items():
        if values is not None:
            writer.add_tensor(name, values)
    return finish(writer)
