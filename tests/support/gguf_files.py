"""Write tiny GGUF models, with no converter and so with no network."""

import json

import numpy as np
import sentencepiece
from safetensors.numpy import load_file


def save_llama(folder, metadata=None):
    """Write the GGUF twin of a Llama that `tiny_models.save_model` made."""
    import gguf

    config = json.loads((folder / "config.json").read_text())
    writer = _new_writer(folder.with_suffix(".gguf"), "llama", folder, config["hidden_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring pairs where transformers rotates halves.
            halves = weight.reshape(-1, 2, config["head_dim"] // 2, weight.shape[1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
    return finish(writer)


def save_rwkv6(path, tokenizer_folder, vocab_size):
    width, head, extra = 128, 64, 32
    writer = _new_writer(path, "rwkv6", tokenizer_folder, width)
    writer.add_context_length(1024)
    writer.add_feed_forward_length(width)
    writer.add_head_count(0)
    writer.add_layer_norm_eps(1e-5)
    writer.add_wkv_head_size(head)
    writer.add_time_mix_extra_dim(extra)
    writer.add_time_decay_extra_dim(extra)
    squares = [f"time_mix_{part}" for part in ("key", "value", "receptance", "gate", "output")]
    squares += [f"channel_mix_{part}" for part in ("key", "value", "receptance")]
    layer = {
        **dict.fromkeys(squares, (width, width)),
        **dict.fromkeys(("time_mix_lerp_x", "channel_mix_lerp_k", "channel_mix_lerp_r"), (width,)),
        "time_mix_lerp_fused": (5, 1, 1, width),
        "time_mix_w1": (5 * extra, width),
        "time_mix_w2": (5, width, extra),
        "time_mix_first": (width // head, head),
        "time_mix_decay": (width,),
        "time_mix_decay_w1": (extra, width),
        "time_mix_decay_w2": (width, extra),
    }
    shapes = {"token_embd": (vocab_size, width), "output": (vocab_size, width)}
    norms = ["token_embd_norm", "output_norm"]
    for block in range(2):
        shapes |= {f"blk.{block}.{name}": shape for name, shape in layer.items()}
        norms += [f"blk.{block}.{name}" for name in ("attn_norm", "attn_norm_2", "time_mix_ln")]
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = random.standard_normal(shape, np.float32) / shape[-1] ** 0.5
        # The decay is slow, so that the recurrent state remembers the whole prompt.
        writer.add_tensor(f"{name}.weight", weight - 4 if name.endswith("decay") else weight)
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
        writer.add_tensor(f"{name}.bias", np.zeros(width, np.float32))
    return finish(writer)


def save_gemma3(path, tokenizer_folder, vocab_size):
    """Write a Gemma 3 whose attention has a sliding window of 8 tokens."""
    width, head = 64, 32
    writer = _new_writer(path, "gemma3", tokenizer_folder, width)
    writer.add_context_length(1024)
    writer.add_feed_forward_length(width)
    writer.add_head_count(width // head)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_sliding_window(8)
    random = np.random.default_rng(0)
    for name in ("token_embd", "output"):
        writer.add_tensor(
            f"{name}.weight", random.standard_normal((vocab_size, width), np.float32) / 8
        )
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for block in range(2):
        for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
            weight = random.standard_normal((width, width), np.float32) / 8
            writer.add_tensor(f"blk.{block}.{name}.weight", weight)
        for name in ["attn", "post_attention", "ffn", "post_ffw", "attn_q", "attn_k"]:
            size = head if name in ("attn_q", "attn_k") else width
            writer.add_tensor(f"blk.{block}.{name}_norm.weight", np.ones(size, np.float32))
    return finish(writer)


def save_vocabulary(path, tokenizer, pre_tokenizer):
    """Write a byte-level `tokenizer.json` with the token types that the converter gives it."""
    import gguf

    kinds, bpe = gguf.TokenType, tokenizer["model"]
    tokens = {id_: (text, kinds.NORMAL) for text, id_ in bpe["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        kind = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
        tokens[added["id"]] = (added["content"], kind)
    texts, types = zip(*(tokens[id_] for id_ in sorted(tokens)), strict=True)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(texts)
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    return finish(writer)


def split(path, target):
    """Copy a file as parts of 8 tensors each, and return the first."""
    import gguf

    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(target, architecture, split_max_tensors=8)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    finish(writer)
    return min(target.parent.glob(f"{target.stem}-00001-of-*"))


def _new_writer(path, architecture, tokenizer_folder, width):
    import gguf

    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(2)
    writer.add_embedding_length(width)
    kinds = gguf.TokenType
    if (tokenizer_folder / "tokenizer.model").exists():
        pieces = sentencepiece.SentencePieceProcessor(str(tokenizer_folder / "tokenizer.model"))
        ids = range(pieces.vocab_size())
        writer.add_tokenizer_model("llama")
        writer.add_token_list([pieces.id_to_piece(token) for token in ids])
        writer.add_token_scores([pieces.get_score(token) for token in ids])
        others = [kinds.BYTE if pieces.is_byte(token) else kinds.NORMAL for token in ids[3:]]
        writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *others])
    else:
        bpe = json.loads((tokenizer_folder / "tokenizer.json").read_text())["model"]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
        writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
        writer.add_token_types([kinds.CONTROL] * 3 + [kinds.NORMAL] * (len(bpe["vocab"]) - 3))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template((tokenizer_folder / "chat_template.jinja").read_text())
    return writer


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.path
