"""Mistral's own formats: `tekken.json`, `params.json` and `consolidated.safetensors`."""

import base64
import json
import re

from safetensors.torch import load_file, save_file

SPECIAL_TOKENS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
]
_MERGED = [b"Go", b"od", b"Good", b" a", b"ll", b" all"]
_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "model.": "",
    "post_attention_layernorm": "ffn_norm",
    "input_layernorm": "attention_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


def save_tekken(folder, vocab_size):
    """Write a vocabulary of all bytes and a few words, after as many special tokens as fit."""
    pieces = [*(bytes([byte]) for byte in range(256)), *_MERGED]
    config = {
        "pattern": r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+",
        "num_vocab_tokens": len(pieces),
        "default_vocab_size": vocab_size,
        "default_num_special_tokens": vocab_size - len(pieces),
        "version": "v7",
    }
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    special = [
        {"rank": rank, "token_str": text, "is_control": True}
        for rank, text in enumerate(SPECIAL_TOKENS)
    ]
    tekken = {"config": config, "vocab": vocab, "special_tokens": special}
    (folder / "tekken.json").write_text(json.dumps(tekken))


def save_native(folder, model_folder):
    """Write a Llama of the hub's format in Mistral's, whose rotary pairs are interleaved."""
    config = json.loads((model_folder / "config.json").read_text())
    params = {
        "dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": config["rope_parameters"]["rope_theta"],
        **{key: config[key] for key in ("head_dim", "vocab_size", "max_position_embeddings")},
    }
    weights = {}
    for name, weight in load_file(model_folder / "model.safetensors").items():
        if re.search("[qk]_proj", name):
            halves = weight.unflatten(0, (-1, 2, config["head_dim"] // 2))
            weight = halves.transpose(1, 2).reshape(weight.shape)
        for theirs, mistrals in _NAMES.items():
            name = name.replace(theirs, mistrals)
        weights[re.sub(r"self_attn\.(.)_proj", r"attention.w\1", name)] = weight
    folder.mkdir()
    (folder / "params.json").write_text(json.dumps(params))
    save_file(weights, folder / "consolidated.safetensors")
    save_tekken(folder, config["vocab_size"])
    return folder
