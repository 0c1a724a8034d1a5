"""Models of real architectures with random weights, and a real SentencePiece tokenizer for them."""

import json
import shutil

import sentencepiece
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from tools.workspace import ROOT

VOCAB_SIZE = 640
# The template writes the BOS itself, as those of Llama and Mistral do.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ ' ' + message.role + ': ' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ ' assistant:' }}{% endif %}"
)
_ATTENTION = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
}
_HYBRID = _ATTENTION | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_DELTA_RULE = _HYBRID | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_MAMBA_2 = {"mamba_n_heads": 16, "mamba_d_head": 32, "mamba_d_state": 24, "mamba_chunk_size": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_CONVOLUTIONS = _HYBRID | {"layer_types": ["conv", "full_attention", "conv"]}
# The last two layers attend to the KV of the first two.
_SHARED_KV = _ATTENTION | {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 12,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "hidden_size_per_layer_input": 16,
}
# No two sizes of a head are equal, and none fills the kernels' tiles evenly.
_LATENT = {key: value for key, value in _ATTENTION.items() if key != "head_dim"} | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 72,
    "q_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 40,
}
_GROUPED_EXPERTS = {
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "n_group": 2,
    "topk_group": 1,
}
_LATENT_MOE = _LATENT | _GROUPED_EXPERTS | {"n_routed_experts": 8, "first_k_dense_replace": 1}
ARCHITECTURES = {
    # The RoPE base is not 10,000, which an engine that misreads the configuration would use.
    "llama": _ATTENTION | {"rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0}},
    "mistral": _ATTENTION | {"sliding_window": 12},
    "gemma3_text": _ATTENTION
    | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    # The soft caps are low enough to matter.
    "gemma2": _ATTENTION | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 5.0},
    "qwen3": _ATTENTION,
    # gpt-oss has attention sinks.
    "gpt_oss": _ATTENTION
    | {"sliding_window": 12, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 8},
    # RWKV rescales the weights of its second layer as it first runs.
    "rwkv": {"hidden_size": 64, "num_hidden_layers": 2, "context_length": 256, "rescale_every": 1},
    # The chunk and the step of the temperature are longer than the server's own check at start.
    "llama4_text": _ATTENTION
    | {"attention_chunk_size": 24, "no_rope_layers": [1, 0], "floor_scale": 20, "attn_scale": 1.0}
    | {"num_local_experts": 4, "intermediate_size_mlp": 256},
    "gemma3n_text": _SHARED_KV | {"activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KV | {"global_head_dim": 128},
    "qwen3_5_text": _DELTA_RULE,
    "qwen3_5_moe_text": _DELTA_RULE | _EXPERTS,
    "qwen3_next": _DELTA_RULE | _EXPERTS,
    "qwen3_moe": _ATTENTION | _EXPERTS,
    "olmo_hybrid": _DELTA_RULE | {"linear_num_key_heads": 4},
    "kimi_linear": _HYBRID
    | {"linear_head_dim": 16, "linear_num_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 32}
    | {"num_experts": 4, "num_experts_per_token": 2, "moe_intermediate_size": 48},
    "deepseek_v2": _LATENT_MOE | {"q_lora_rank": None},
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite", "mistral4", "axk1"), _LATENT_MOE),
    **dict.fromkeys(("minicpm3", "youtu"), _LATENT),
    "longcat_flash": _LATENT
    | {"num_layers": 1, "head_dim": 16, "ffn_hidden_size": 256, "expert_ffn_hidden_size": 48}
    | {"n_routed_experts": 4, "zero_expert_num": 2, "moe_topk": 2},
    "bailing_hybrid": _LATENT
    | _GROUPED_EXPERTS
    | {"num_local_experts": 8, "first_k_dense_replace": 1, "layer_group_size": 2, "head_dim": 16},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS | _EXPERTS | {"num_dense_layers": 1},
    "granitemoehybrid": _HYBRID | _MAMBA_2 | {"num_local_experts": 4, "attention_multiplier": 0.06},
    "bamba": _ATTENTION | _MAMBA_2 | {"attn_layer_indices": [1], "mamba_n_groups": 2},
    "falcon_h1": _ATTENTION | _MAMBA_2 | {"mamba_d_ssm": 512},
    "nemotron_h": {key: value for key, value in _ATTENTION.items() if key != "num_hidden_layers"}
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
    | {"moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 48, "chunk_size": 16},
    "jamba": _ATTENTION | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},
    "mamba2": {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 16, "chunk_size": 16}
    | {"num_heads": 8, "head_dim": 16, "n_groups": 2},
    "falcon_mamba": {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 8},
}
_VISION = {"hidden_size": 32, "intermediate_size": 32}
_TOWER = _VISION | {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 256}
# Each multimodal architecture has its text model, and the settings of its vision tower.
MULTIMODAL = {
    "mistral3": ("mistral", _TOWER | {"model_type": "pixtral"}),
    "qwen2_5_vl": ("qwen2_5_vl_text", _QWEN_TOWER),
    "qwen3_vl": ("qwen3_vl_text", _QWEN_TOWER),
    "qwen3_5": ("qwen3_5_text", _QWEN_TOWER),
    "gemma3": ("gemma3_text", _TOWER),
    "gemma4": ("gemma4_text", _TOWER | {"num_key_value_heads": 2}),
    "llama4": ("llama4_text", _TOWER | {"projector_input_dim": 32, "projector_output_dim": 32}),
    "lfm2_vl": ("lfm2", _TOWER | {"model_type": "siglip2_vision_model"}),
    "smolvlm": ("llama", _TOWER),
}
ARCHITECTURES["qwen2_5_vl_text"] = _ATTENTION | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
}


def train_tokenizer(folder):
    """Follow Llama's recipe: BPE with byte fallback, a space before the text, and a BOS."""
    lines = [*(ROOT / "LICENSE").read_text().splitlines(), *["Good morning all"] * 50]
    with (folder / "tokenizer.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(line.strip() for line in lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=VOCAB_SIZE,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    return folder


def save_model(folder, tokenizer_folder, architecture, text_model=None, **overrides):
    """`text_model` takes the place of a multimodal architecture's usual one."""
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    text, tower = MULTIMODAL.get(architecture, (architecture, None))
    text = text_model or text
    config = AutoConfig.for_model(text, **settings_of(text) | tokens | overrides)
    if tower:
        parts = {"text_config": config.to_dict(), "vision_config": dict(tower)}
        config = AutoConfig.for_model(architecture, **parts)
    torch.manual_seed(0)
    model = (AutoModelForImageTextToText if tower else AutoModelForCausalLM).from_config(config)
    enlarge_weights(model)
    shutil.copytree(tokenizer_folder, folder, dirs_exist_ok=True)
    model.save_pretrained(folder)
    return folder


def settings_of(architecture):
    return ARCHITECTURES.get(architecture, _ATTENTION)


@torch.no_grad()
def enlarge_weights(model):
    """With fresh weights the context hardly matters, which would hide a wrong cache."""
    for name, weight in model.named_parameters():
        if weight.dim() == 2 and min(weight.shape) >= 16:
            weight.normal_(std=1.6 / weight.shape[1] ** 0.5)
        elif weight.dim() == 3 and "conv" in name:
            weight.normal_(std=0.5)
        elif weight.dim() == 3 and "experts" in name:
            weight.normal_(std=0.1)
        elif name.endswith("A_log"):  # A recurrent state must outlast a few tokens.
            weight.uniform_(-4, -1)


def save_adapter(folder, model_folder, kind, seed, targets=("q_proj", "v_proj", "down_proj")):
    """Save a PEFT adapter with random weights. `kind` is `lora` or `soft`."""
    import peft

    torch.manual_seed(seed)
    if kind == "lora":
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=8,
            lora_alpha=16,
            target_modules=list(targets),
            init_lora_weights=False,
        )
    else:
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=10)
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    peft.get_peft_model(model, config).save_pretrained(folder)
    return folder
