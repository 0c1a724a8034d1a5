"""The transformers settings that each architecture's GGUF header stands for.

llama.cpp defines what a file means, so the defaults and the rules for certain sizes are its own.
"""

import math
from typing import Any, TypeAlias

from tokenwire_backends.transformers.gguf import rope
from tokenwire_backends.transformers.gguf.header import Header

Settings: TypeAlias = dict[str, Any]

_KV_HEADS, _WINDOW_PATTERN = "attention.head_count_kv", "attention.sliding_window_pattern"
_FULL, _SLIDING, _RECURRENT = "full_attention", "sliding_attention", "linear_attention"
_GEMMA_3_27B_LAYERS = 62
_SIGMOID_GATING = 2


def llama(header: Header) -> Settings:
    if header.get("expert_count", 0):
        return _decoder(header, "mixtral") | _experts(header, "num_local_experts")
    return _decoder(header, "llama")


def mistral3(header: Header) -> Settings:
    settings = _decoder(header, "ministral3")
    parameters = settings["rope_parameters"] | rope.original_window(header)
    parameters["llama_4_scaling_beta"] = header.get("attention.temperature_scale", 0.0)
    if parameters["rope_type"] == "yarn":
        parameters |= {
            "beta_fast": header.get("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": header.get("rope.scaling.yarn_beta_slow", 1.0),
            "mscale": 1.0,
            "mscale_all_dim": header.get("rope.scaling.yarn_log_multiplier", 0.0),
        }
    return settings | {"rope_parameters": parameters}


def smollm3(header: Header) -> Settings:
    return _decoder(header, "smollm3") | {"no_rope_layer_interval": 4}


def qwen2(header: Header) -> Settings:
    return _decoder(header, "qwen2")


def qwen2moe(header: Header) -> Settings:
    experts = _qwen_experts(header) | _qwen_shared_expert(header)
    return _decoder(header, "qwen2_moe") | experts | {"norm_topk_prob": False}


def qwen3(header: Header) -> Settings:
    return _decoder(header, "qwen3")


def qwen3moe(header: Header) -> Settings:
    return _decoder(header, "qwen3_moe") | _qwen_experts(header) | {"norm_topk_prob": True}


def qwen35(header: Header) -> Settings:
    settings = _base(header, "qwen3_5_text") | _uniform_layers(header)
    # llama.cpp norms the delta rule's keys with the file's epsilon, and the library with this one.
    is_usual = math.isclose(settings["rms_norm_eps"], 1e-6, rel_tol=1e-3)
    header.require("attention.layer_norm_rms_epsilon", is_usual)
    # The blocks that predict further tokens come last, and are no part of the model itself.
    layers = header.get("block_count") - header.get("nextn_predict_layers", 0)
    recurrent = _all_but_each(header.get("full_attention_interval", 4), header)
    recurrent = header.per_layer("attention.recurrent_layers", recurrent)[:layers]
    # Each frequency takes one of three axes in turn. llama.cpp does not rotate any that is left.
    sections, head = header.get("rope.dimension_sections"), settings["head_dim"]
    turns = (n % sum(sections) for n in range(header.get("rope.dimension_count", head) // 2))
    header.require("rope.dimension_sections", all(n // 3 < sections[n % 3] for n in turns))
    axes = {"mrope_section": sections[:3], "mrope_interleaved": True}
    return settings | {
        "num_hidden_layers": layers,
        "layer_types": [_RECURRENT if each else _FULL for each in recurrent],
        "rope_parameters": rope.scaled_rope(header) | rope.rotated_share(header, head) | axes,
        "linear_conv_kernel_dim": header.get("ssm.conv_kernel"),
        "linear_num_key_heads": header.get("ssm.group_count"),
        "linear_key_head_dim": header.get("ssm.state_size"),
        "linear_num_value_heads": header.get("ssm.time_step_rank"),
        "linear_value_head_dim": header.get("ssm.inner_size") // header.get("ssm.time_step_rank"),
    }


def qwen35moe(header: Header) -> Settings:
    experts = _qwen_experts(header) | _qwen_shared_expert(header)
    return qwen35(header) | experts | {"model_type": "qwen3_5_moe_text"}


def gemma3(header: Header) -> Settings:
    settings = _decoder(header, "gemma3_text") | _sliding_layers(header, period=6)
    scalar = settings["head_dim"]
    if settings["num_hidden_layers"] == _GEMMA_3_27B_LAYERS:
        scalar = settings["hidden_size"] // settings["num_attention_heads"]
    return settings | {
        "rope_parameters": _gemma_rope(header),
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": header.get("final_logit_softcapping", 0) or None,
    }


def gemma4(header: Header) -> Settings:
    settings = _base(header, "gemma4_text") | _sliding_layers(header, period=6)
    kinds, shared = settings["layer_types"], header.get("attention.shared_kv_layers", 0)
    # The library makes the last layer a full one, and shares the KV of the last of each kind.
    header.require(_WINDOW_PATTERN, kinds[-1] == _FULL)
    sources = kinds[:-shared][-2:]
    header.require("attention.shared_kv_layers", not shared or sources == [_SLIDING, _FULL])
    full_head, head = settings["head_dim"], header.get("attention.key_length_swa")
    header.expect("attention.value_length_swa", head)
    header.expect("rope.dimension_count", full_head)
    header.require("rope.dimension_count_swa", header.get("rope.dimension_count_swa") == head)
    kv_heads = header.per_layer(_KV_HEADS, settings["num_attention_heads"])
    widths = header.per_layer("feed_forward_length")
    if header.get("expert_count", 0):
        settings |= {
            "enable_moe_block": True,
            "num_experts": header.get("expert_count"),
            "top_k_experts": header.uniform("expert_used_count"),
            "moe_intermediate_size": header.uniform("expert_feed_forward_length"),
        }
    return settings | {
        "head_dim": head,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            layer: {"head_dim": full_head, "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(kinds)
            if kind == _FULL
        },
        "attention_k_eq_v": not any(
            f"blk.{kinds.index(_FULL)}.{name}.weight" in header.tensors
            for name in ("attn_v", "attn_qkv")
        ),
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "vocab_size_per_layer_input": settings["vocab_size"],
        "hidden_size_per_layer_input": header.get("embedding_length_per_layer_input"),
        "rope_parameters": _gemma_rope(header),
        "final_logit_softcapping": header.get("final_logit_softcapping", 30.0) or None,
    }


def gpt_oss(header: Header) -> Settings:
    settings = _decoder(header, "gpt_oss") | _sliding_layers(header, period=2)
    header.expect("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    width = {"intermediate_size": header.uniform("expert_feed_forward_length")}
    return settings | _experts(header, "num_local_experts") | width


def phi3(header: Header) -> Settings:
    """llama.cpp turns this architecture's sliding window off."""
    settings = _base(header, "phi3") | _uniform_layers(header) | rope.original_window(header)
    is_long = not header.tensors.keys().isdisjoint(rope.LONG_ROPE.values())
    parameters = rope.long_rope(header) if is_long else rope.scaled_rope(header)
    header.require("rope.scaling.factor", parameters["rope_type"] in ("default", "longrope"))
    parameters |= rope.rotated_share(header, settings["head_dim"])
    return settings | {"rope_parameters": parameters, "sliding_window": None}


def lfm2(header: Header) -> Settings:
    header.expect("attention.sliding_window", 0)
    settings = _decoder(header, "lfm2")
    return settings | {
        "layer_types": [_FULL if heads else "conv" for heads in header.per_layer(_KV_HEADS)],
        "norm_eps": settings["rms_norm_eps"],
        "conv_L_cache": header.get("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def lfm2moe(header: Header) -> Settings:
    header.require("expert_gating_func", header.get("expert_gating_func") == _SIGMOID_GATING)
    own = {
        "model_type": "lfm2_moe",
        "num_dense_layers": header.get("leading_dense_block_count", 0),
        "moe_intermediate_size": header.uniform("expert_feed_forward_length"),
    }
    return lfm2(header) | _experts(header, "num_experts") | own


def granite(header: Header) -> Settings:
    header.expect("rope.scaling.finetuned", True)  # For Granite, this turns the rotation on.
    if not header.get("expert_count", 0):
        return _granite(header, "granite")
    return _granite(header, "granitemoeshared") | _granite_experts(header)


def granitehybrid(header: Header) -> Settings:
    settings = _granite(header, "granitemoehybrid") | _granite_experts(header)
    if not settings["num_local_experts"]:
        settings["shared_intermediate_size"] = settings["intermediate_size"]
    inner, heads = header.get("ssm.inner_size"), header.get("ssm.time_step_rank")
    return settings | {
        "layer_types": [_FULL if each else _RECURRENT for each in header.per_layer(_KV_HEADS)],
        "position_embedding_type": "rope" if header.get("rope.scaling.finetuned", True) else None,
        "mamba_expand": inner // settings["hidden_size"],
        "mamba_n_heads": heads,
        "mamba_d_head": inner // heads,
        "mamba_n_groups": header.get("ssm.group_count"),
        "mamba_d_state": header.get("ssm.state_size"),
        "mamba_d_conv": header.get("ssm.conv_kernel"),
        # A plain forward pass takes memory by the square of this, and its results do not change.
        "mamba_chunk_size": 16,
    }


def _base(header: Header, model_type: str) -> Settings:
    """Return the settings that every architecture has."""
    header.expect("attention.causal", True)
    header.expect("pooling_type", 0)
    header.get("expert_count", 0)  # The tensors show whether a dense architecture has any.
    header.expect("expert_group_count", 0, 1)
    if "token_embd.weight" not in header.tensors:
        raise NotImplementedError("it lacks the tensor token_embd.weight")
    width, heads = header.get("embedding_length"), header.uniform("attention.head_count")
    head = header.get("attention.key_length", width // heads)
    values = header.get("attention.value_length", width // heads)
    header.require("attention.value_length", values == head)
    return {
        "model_type": model_type,
        "vocab_size": header.tensors["token_embd.weight"].out_features,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "max_position_embeddings": header.get("context_length"),
        "num_hidden_layers": header.get("block_count"),
        "hidden_size": width,
        "num_attention_heads": heads,
        "head_dim": head,
        "rms_norm_eps": header.get("attention.layer_norm_rms_epsilon"),
        # The library's defaults are those of one published vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _uniform_layers(header: Header) -> Settings:
    return {
        "num_key_value_heads": header.uniform(_KV_HEADS, header.get("attention.head_count")),
        "intermediate_size": header.uniform("feed_forward_length", 0),
    }


def _decoder(header: Header, model_type: str) -> Settings:
    """Return the settings of a model whose layers have one size, and rotate their whole heads."""
    settings = _base(header, model_type) | _uniform_layers(header)
    header.expect("rope.dimension_count", settings["head_dim"])
    return settings | {"rope_parameters": rope.scaled_rope(header)}


def _all_but_each(period: int, header: Header) -> list[bool]:
    """Mark all blocks but the last of each period. A period of zero never ends."""
    return [not period or n % period < period - 1 for n in range(header.get("block_count"))]


def _sliding_layers(header: Header, period: int) -> Settings:
    window = header.get("attention.sliding_window", 0)
    pattern = header.get(_WINDOW_PATTERN, period)
    is_listed = isinstance(pattern, list)
    slides = header.per_layer(_WINDOW_PATTERN) if is_listed else _all_but_each(pattern, header)
    return {
        # The library builds a mask for the window even if no layer slides.
        "sliding_window": window or header.get("context_length"),
        "layer_types": [_SLIDING if window and each else _FULL for each in slides],
    }


def _gemma_rope(header: Header) -> Settings:
    local = rope.plain_rope(header, "rope.freq_base_swa")
    return {_FULL: rope.scaled_rope(header), _SLIDING: local}


def _experts(header: Header, count_name: str) -> Settings:
    picks = header.uniform("expert_used_count", 0)
    return {count_name: header.get("expert_count", 0), "num_experts_per_tok": picks}


def _qwen_experts(header: Header) -> Settings:
    even_share = header.uniform("feed_forward_length", 0) // header.uniform("expert_used_count")
    width = header.uniform("expert_feed_forward_length", 0) or even_share
    return _experts(header, "num_experts") | {"moe_intermediate_size": width}


def _qwen_shared_expert(header: Header) -> Settings:
    width = header.get("expert_shared_feed_forward_length", 0)
    return {"shared_expert_intermediate_size": width or header.uniform("feed_forward_length")}


def _granite(header: Header, model_type: str) -> Settings:
    settings = _decoder(header, model_type)
    return settings | {
        "logits_scaling": header.get("logit_scale", 0) or 1.0,
        "residual_multiplier": header.get("residual_scale", 0) or 1.0,
        "embedding_multiplier": header.get("embedding_scale", 0) or 1.0,
        "attention_multiplier": header.get("attention.scale", 0) or settings["head_dim"] ** -0.5,
    }


def _granite_experts(header: Header) -> Settings:
    shared = {"shared_intermediate_size": header.get("expert_shared_feed_forward_length", 0)}
    return _experts(header, "num_local_experts") | shared
