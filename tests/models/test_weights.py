"""A tensor is read, known to be inert, or refused by name. So is a method of quantization."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.reference import Reference
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.transformers.loading.setup import TorchSetup

IDS = list(range(300, 320))
ATTENTION = "model.layers.0.self_attn"


def changed(folder, target, tensors=(), **config):
    """Copy a model, with more tensors, each all ones unless it is given, and other settings."""
    shutil.copytree(folder, target, dirs_exist_ok=True)
    added = tensors if isinstance(tensors, dict) else {name: torch.ones(256) for name in tensors}
    path = target / "model.safetensors"
    save_file(load_file(folder / path.name) | added, path, {"format": "pt"})
    path = target / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return target


def load(folder):
    options = LoadOptions(model=str(folder), device="cpu")
    return TorchSetup(options, Checkpoint(options), gpu_path=False).model


def in_fp8(folder):
    """Return the projections as ModelOpt saves them, with one scale for each tensor."""
    tensors = {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("_proj.weight", ".w1.weight")):
            tensors[f"{name}_scale"] = scale = weight.abs().max() / 448
            tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
    return tensors


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
@pytest.mark.parametrize(
    ("quantization", "complaint"),
    [
        (None, "weight_scale"),
        ({"quant_algo": "FP8"}, "no quant_method"),
        ({"quant_algo": "FP8", "quant_method": "modelopt"}, "modelopt"),
    ],
)
def test_scales_that_would_be_dropped(tiny_model, tmp_path, architecture, quantization, complaint):
    folder = tiny_model(architecture)
    with pytest.raises(LoadError, match=complaint):
        load(changed(folder, tmp_path, in_fp8(folder), quantization_config=quantization))


def test_scales_of_another_layout_than_the_methods(tiny_model, tmp_path):
    method = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    tensors = in_fp8(tiny_model()) | {f"{ATTENTION}.q_proj.weight_scale": torch.ones(3)}
    with pytest.raises(LoadError, match="weight_scale"):
        load(changed(tiny_model(), tmp_path, tensors, quantization_config=method))


@pytest.mark.parametrize(
    "name",
    [
        f"{ATTENTION}.q_proj.bias",
        f"{ATTENTION}.q_norm.weight",
        f"{ATTENTION}.q_proj.lora_A.weight",
        "model.layers.2.input_layernorm.weight",
        "model.embed_layernorm.weight",
    ],
)
def test_a_weight_that_the_architecture_lacks(tiny_model, tmp_path, name):
    with pytest.raises(LoadError, match=f"nothing would read 1 .* {name}"):
        load(changed(tiny_model(), tmp_path, [name]))


@pytest.mark.parametrize("change", ["missing", "wider"])
def test_one_expert_that_is_missing_or_has_another_shape(tiny_model, tmp_path, change):
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    folder = changed(tiny_model("qwen3_moe"), tmp_path, {name: torch.ones(49, 256)})
    if change == "missing":
        tensors = load_file(path := folder / "model.safetensors")
        save_file({key: each.clone() for key, each in tensors.items() if key != name}, path)
    with pytest.raises(LoadError, match="weights"):
        load(folder)


def test_float32_tensors_among_those_of_16_bits_keep_their_precision(tiny_model, tmp_path):
    stored = load_file(tiny_model("qwen3_moe") / "model.safetensors")
    mixed = {k: w.bfloat16() if w.dim() > 1 else w + torch.rand_like(w) for k, w in stored.items()}
    folder = changed(tiny_model("qwen3_moe"), tmp_path, mixed, dtype="bfloat16")
    with torch.inference_mode():
        logits = load(folder)(torch.tensor([IDS])).logits[0].numpy()
    np.testing.assert_allclose(logits, Reference(folder).logits(IDS), atol=1e-4)


def test_inert_tensors_change_nothing(tiny_model, tmp_path):
    folder = tiny_model(tie_word_embeddings=True)
    names = [
        *(f"{ATTENTION}.{end}" for end in ("rotary_emb.inv_freq", "masked_bias", "k_scale")),
        *("mtp.fc.weight", "model.layers.2.eh_proj.weight", "v_head.summary.weight"),
        *("vision_tower.post_layernorm.weight", "multi_modal_projector.linear_1.weight"),
    ]
    tensors = {name: torch.ones(256) for name in names} | {
        f"{ATTENTION}.q_proj.bias": torch.zeros(256),
        "lm_head.weight": load_file(folder / "model.safetensors")["model.embed_tokens.weight"],
    }
    model = load(changed(folder, tmp_path, tensors, num_nextn_predict_layers=1))
    with torch.inference_mode():
        logits = model(torch.tensor([IDS])).logits[0].numpy()
    np.testing.assert_allclose(logits, Reference(folder).logits(IDS), atol=1e-4)
