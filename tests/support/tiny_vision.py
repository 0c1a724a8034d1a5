"""Tiny models that take images, with random weights and each family's own processor."""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from tests.support import tiny_models
from tools import artifacts

_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 64, "intermediate_size": 128, "depth": 2, "num_heads": 2}
_QWEN_TOWER |= {"out_hidden_size": 256}
_QWEN_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "image_token": "<|image_pad|>",
    "vision_end_token": "<|vision_end|>",
    "video_token": "<|video_pad|>",
}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_GEMMA_TOKENS |= {"image_token": "<image_soft_token>"}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}


class Family(NamedTuple):
    text: tuple[str, dict]  # These are the text model's type and settings.
    tower: dict
    tokens: dict  # These are the tokenizer's named tokens.
    written: str  # The chat template writes this for an image.
    image_processor: tuple[str, dict]
    processor: tuple[str, dict]
    config: dict = {}  # noqa: RUF012 (a tuple's default)


def _qwen(text, tower, patch, processor):
    size = {"shortest_edge": 4 * (2 * patch) ** 2, "longest_edge": 256 * (2 * patch) ** 2}
    images = ("Qwen2VL", {"patch_size": patch, "size": size})
    written = "<|vision_start|><|image_pad|><|vision_end|>"
    return Family(text, _QWEN_TOWER | tower, _QWEN_TOKENS, written, images, (processor, {}))


FAMILIES = {
    "idefics3": Family(
        ("llama", {"architectures": ["LlamaForCausalLM"]}),
        _TOWER | {"image_size": 64, "patch_size": 8},
        {"image_token": "<image>"},
        "<image>",
        ("Idefics3", {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}),
        ("Idefics3", {"image_seq_len": 16}),
        {"scale_factor": 2, "pad_token_id": 0},
    ),
    "qwen2_5_vl": _qwen(
        ("qwen2_5_vl_text", {"rope_parameters": _AXES}),
        {"fullatt_block_indexes": [1]},
        14,
        "Qwen2_5_VL",
    ),
    "qwen3_vl": _qwen(
        ("qwen3_vl_text", {"rope_parameters": _AXES | {"mrope_interleaved": True}}),
        {"deepstack_visual_indexes": [0], "num_position_embeddings": 64},
        16,
        "Qwen3VL",
    ),
    "qwen3_5": _qwen(("qwen3_5_text", {}), {"num_position_embeddings": 64}, 16, "Qwen3VL"),
    "gemma3": Family(
        ("gemma3_text", {"sliding_window": 48}),
        _TOWER | {"image_size": 96, "patch_size": 8, "vision_use_head": False},
        _GEMMA_TOKENS,
        "<start_of_image>",
        ("Gemma3", {"size": {"height": 96, "width": 96}}),
        ("Gemma3", {"image_seq_length": 36}),
        {"mm_tokens_per_image": 36},
    ),
    "gemma4": Family(
        ("gemma4_text", {"sliding_window": 80, "use_bidirectional_attention": "vision"}),
        _TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 256},
        _GEMMA_TOKENS
        | {f"{name}_token": f"<|{name}|>" for name in ("audio", "boa", "eoa", "video")},
        "<image_soft_token>",
        ("Gemma4", {"max_soft_tokens": 70}),
        ("Gemma4", {}),
    ),
    "mistral3": Family(
        ("mistral", {"sliding_window": None}),
        _TOWER | {"model_type": "pixtral", "image_size": 256, "patch_size": 8},
        {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
        "[IMG]",
        ("Pixtral", {"size": {"longest_edge": 128}, "patch_size": 8}),
        ("Pixtral", {"patch_size": 8, "spatial_merge_size": 2}),
    ),
    "lfm2_vl": Family(
        ("lfm2", {}),
        _TOWER | {"model_type": "siglip2_vision_model", "vision_use_head": False},
        {"image_token": "<image>", "image_start_token": "<|image_start|>"}
        | {"image_end_token": "<|image_end|>", "image_thumbnail_token": "<|img_thumbnail|>"},
        "<image>",
        ("Lfm2Vl", {"min_image_tokens": 16, "max_image_tokens": 64, "do_image_splitting": False}),
        ("Lfm2Vl", {}),
        {"projector_hidden_size": 64},
    ),
    "llava": Family(
        ("llama", {}),
        _TOWER | {"model_type": "clip_vision_model", "image_size": 48, "patch_size": 8},
        {"image_token": "<image>"},
        "<image>\n",
        ("CLIP", {"size": {"shortest_edge": 48}, "crop_size": {"height": 48, "width": 48}}),
        (
            "Llava",
            {"patch_size": 8, "num_additional_image_tokens": 1}
            | {"vision_feature_select_strategy": "default"},
        ),
    ),
}
NEED_TORCHVISION = ("mistral3", "lfm2_vl")


def save(folder, name, vocabulary=None):
    """By default a family gets SmolVLM's vocabulary, which llama.cpp's converter knows."""
    family = FAMILIES[name]
    source = vocabulary or artifacts.hub_tokenizer(artifacts.VISION_MODEL)
    tokenizer = AutoTokenizer.from_pretrained(
        source, extra_special_tokens=family.tokens, eos_token="<|im_end|>"
    )
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", family.written)
    tokenizer.save_pretrained(folder)

    kind, settings = family.image_processor
    settings = _HALVES | settings | {"image_processor_type": f"{kind}ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    kind, settings = family.processor
    settings = settings | {"processor_class": f"{kind}Processor"}
    (folder / "processor_config.json").write_text(json.dumps(settings))

    kind, settings = family.text
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    sizes |= {"vocab_size_per_layer_input": len(tokenizer)} if name == "gemma4" else {}
    text = AutoConfig.for_model(kind, **tiny_models.settings_of(kind) | ids | sizes | settings)
    parts = {"text_config": text.to_dict(), "vision_config": dict(family.tower)}
    config = AutoConfig.for_model(name, **parts, **family.config)
    for key, token in family.tokens.items():
        setattr(config, f"{key}_id", tokenizer.convert_tokens_to_ids(token))
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    tiny_models.enlarge_weights(model)
    with torch.no_grad():  # Otherwise every image would look much the same.
        for weight in model.parameters():
            if weight.dim() > 3:
                weight.normal_(std=2 / weight[0].numel() ** 0.5)
    model.save_pretrained(folder)
    if name == "gemma3":  # llama.cpp's converter knows only the names of the released checkpoints.
        weights = load_file(path := folder / "model.safetensors")
        inner = {k.replace("_tower.", "_tower.vision_model."): w for k, w in weights.items()}
        save_file(inner, path)
    return folder
