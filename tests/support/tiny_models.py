"""Models of real architectures with random weights, and a real SentencePiece tokenizer for them."""

import json
import shutil

import sentencepiece
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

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


def save_model(folder, tokenizer_folder, architecture, **overrides):
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = AutoConfig.for_model(
        architecture, **ARCHITECTURES.get(architecture, _ATTENTION) | tokens | overrides
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    # Fresh weights are so small that the context hardly matters, which would hide a wrong cache.
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 2 and min(weight.shape) >= 16:
                weight.normal_(std=1.6 / weight.shape[1] ** 0.5)
    shutil.copytree(tokenizer_folder, folder, dirs_exist_ok=True)
    model.save_pretrained(folder)
    return folder


def save_adapter(folder, model_folder, kind, seed):
    """Save a PEFT adapter with random weights. `kind` is `lora` or `soft`."""
    import peft

    torch.manual_seed(seed)
    if kind == "lora":
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=8,
            lora_alpha=16,
            target_modules=["q_proj", "v_proj", "down_proj"],
            init_lora_weights=False,
        )
    else:
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=10)
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    peft.get_peft_model(model, config).save_pretrained(folder)
    return folder
