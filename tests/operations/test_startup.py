"""A server that cannot start says why, and what to do, in one line."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BertConfig, T5Config

from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.llama_cpp.devices import gpus
from tokenwire_backends.transformers.backend import load_model


def test_a_missing_model(fails_to_start, tmp_path):
    assert "does not exist" in fails_to_start(tmp_path / "absent.gguf")


@pytest.mark.parametrize("size", [0, 100, -5000])
def test_a_truncated_gguf(fails_to_start, gguf, tmp_path, size):
    (tmp_path / "cut.gguf").write_bytes(gguf.read_bytes()[:size])
    assert "download or convert it again" in fails_to_start(tmp_path / "cut.gguf")


def test_llama_cpps_own_cause_is_quoted(fails_to_start, gguf, tmp_path):
    (tmp_path / "m.gguf").write_bytes(gguf.read_bytes().replace(b"1.ffn_up", b"1.ffn_xx"))
    assert "blk.1.ffn_up.weight" in fails_to_start(tmp_path / "m.gguf")


def test_truncated_safetensors(fails_to_start, tiny_model, tmp_path):
    weights = shutil.copytree(tiny_model(), tmp_path / "cut") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-5000])
    assert "cannot load the weights" in fails_to_start(weights.parent)


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors")


def need_remote_code(folder):
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (T5Config().save_pretrained, "an encoder-decoder model"),
        (BertConfig(architectures=["BertForMaskedLM"]).save_pretrained, "not a causal model"),
        (drop_a_weight, "lacks 1 of its weights"),
        (need_remote_code, "pass --trust-remote-code"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "cannot load the configuration"),
        (lambda folder: (folder / "model.safetensors").unlink(), "get its weights"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_that_cannot_be_served(tiny_model, tmp_path, damage, complaint):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    damage(folder)
    with pytest.raises(LoadError, match=complaint) as caught:
        load_model(LoadOptions(model=str(folder)))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--backend llamacpp", "not known; use transformers, llama-cpp"),
        ("--adapter a=/no/such.gguf", "cannot load the adapter"),
        ("--extension json:dumps", "has none of on_input"),
        ("--dtype float16", "--dtype does not apply to a GGUF file"),
        ("--quantize int8", "--quantize does not apply to a GGUF file"),
        ("--revision main", "--revision is for hub models"),
        ("--context-length 999", "above the model's window; use 256"),
        ("--backend llama-cpp --max-concurrent 300", "at most 256"),
        ("--default temprature=1", "no such field"),
        ("--default top_p=2", "--default sampling.top_p: must be from 0 to 1"),
        ("--default top_k=many", "--default top_k:"),
        ("--default token_ids=[640]", "outside the vocabulary of 640"),
        ("--default echo", "expected KEY=VALUE"),
        ("--chat-template llama2", "give a file or one of"),
        ("--engine-arg n_nonsense=1", "not known to llama.cpp"),
        ("--engine-arg n_ubatch=big", "must be of type int"),
        ("--listen 50051", "expected HOST:PORT or unix:PATH"),
        ("--listen unix:/no/such/folder/socket", "No such file"),
    ],
)
def test_a_bad_setting(fails_to_start, gguf, arguments, complaint):
    assert complaint in fails_to_start(gguf, *arguments.split())


def test_a_model_for_the_other_backend(fails_to_start, tiny_model, gguf):
    assert "needs a .gguf file" in fails_to_start(tiny_model(), "--backend", "llama-cpp")
    with pytest.raises(LoadError, match="or a GGUF file"):
        load_model(LoadOptions(model=str(gguf)))


@pytest.mark.skipif(bool(gpus()) or torch.cuda.is_available(), reason="this machine has a GPU")
def test_asking_for_a_gpu_that_is_not_there(fails_to_start, gguf, tiny_model):
    assert "llama.cpp finds none" in fails_to_start(gguf, "--gpu-layers", "10")
    with pytest.raises(LoadError, match="finds 0 GPUs"):
        load_model(LoadOptions(model=str(tiny_model()), device="cuda"))
