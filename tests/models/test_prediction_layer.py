"""A checkpoint's own layer for multi-token prediction drafts with no flag."""

import shutil
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.support import prediction
from tests.support.drafting import drafting_server, drafts_of
from tests.support.gguf_converter import converter
from tests.support.gguf_variants import add_prediction_block, quantize
from tests.support.prediction import sentence
from tests.support.reference import Reference
from tests.support.tiny_models import save_model
from tokenwire_backends.runtime.sampler import Sampler

GREEDY = {"temperature": 0, "max_tokens": 24}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, sentencepiece_folder):
    """Give a function that returns a checkpoint, its GGUF file, the model and its layer."""
    with converter() as convert:

        @cache
        def trained(experts=False):
            folder = tmp_path_factory.mktemp("prediction") / "model"
            modules = prediction.train(folder, sentencepiece_folder, experts=experts, steps=100)
            return folder, convert(folder), *modules

        yield trained


@pytest.mark.parametrize("weights", ["float32", "int8", "gguf", "q8_0"])
def test_its_drafts_are_accepted(trained, weights):
    folder, file, *_ = trained()
    model = quantize(file, weights) if weights == "q8_0" else file if weights == "gguf" else folder
    with drafting_server(model, quantize="int8" if weights == "int8" else None) as server:
        for pair in ((1, 2), (4, 9), (15, 0)):
            words = sentence(*pair, 28)
            assert list(server.client.complete(tokens=words[:4], **GREEDY).token_ids) == words[4:]
        accepted, rejected = drafts_of(server, "mtp")
    assert accepted > max(20, rejected)


@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize("is_gguf", [False, True])
def test_each_guess_has_the_logits_of_the_formula(trained, monkeypatch, is_gguf, experts):
    """A hot answer is mostly not what the layer has learnt, so many drafts are taken back."""
    (folder, file, model, layer), guesses, guess = trained(experts), [], Sampler.guess

    def record(sampler, logits, draft):
        guesses.append((sampler.position, list(draft), logits.copy()))
        return guess(sampler, logits, draft)

    monkeypatch.setattr(Sampler, "guess", record)
    prompt, request = sentence(3, 8, 5), {"temperature": 2.5, "seed": 1, "max_tokens": 40}
    request |= {"suppress_eos": True}
    with drafting_server(file if is_gguf else folder) as server:
        answer = list(server.client.complete(tokens=prompt, **request).token_ids)
        assert min(drafts_of(server, "mtp")) > 2
    with drafting_server(folder, no_speculation=True) as plain:
        assert list(plain.client.complete(tokens=prompt, **request).token_ids) == answer
    with torch.no_grad():
        states = model.model(torch.tensor([prompt + answer]))[0][:, len(prompt) - 1 :]
        for position, draft, logits in guesses:
            hidden = states[:, :position]
            for length in range(len(draft) + 1):
                ids = torch.tensor([answer[:position] + draft[:length]])
                own = layer(model.model.embed_tokens(ids), hidden)[:, -1:]
                hidden = torch.cat([hidden, own], 1)
            np.testing.assert_allclose(logits, model.lm_head(own)[0, 0], atol=1e-3)
    assert {len(draft) for _, draft, _ in guesses} >= {0, 1, 2}


def test_a_layer_that_lacks_a_weight_is_left_out(trained, tmp_path, caplog):
    folder = shutil.copytree(trained()[0], tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    del weights["mtp.layers.0.mlp.up_proj.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with drafting_server(folder) as server:
        words = sentence(1, 2, 28)
        assert list(server.client.complete(tokens=words[:4], **GREEDY).token_ids) == words[4:]
    assert "cannot take its prediction layer: its weights differ" in caplog.text
    assert "mlp.up_proj" in caplog.text


def test_a_checkpoint_with_a_vision_tower_in_16_bits(sentencepiece_folder, tmp_path):
    kinds = ["linear_attention", "linear_attention", "full_attention"]
    folder = save_model(tmp_path, sentencepiece_folder, "qwen3_5", layer_types=kinds)
    path = folder / "model.safetensors"
    add_prediction_block(path, AutoConfig.from_pretrained(folder).text_config)
    save_file({name: each.bfloat16() for name, each in load_file(path).items()}, path)
    with drafting_server(folder) as server:
        answer = server.client.complete(tokens=[1, 300, 301], **GREEDY)
        assert drafts_of(server, "mtp").rejected
        assert server.client.get_model().execution_path == "compiled"
    Reference(folder).assert_greedy([1, 300, 301], answer.token_ids, 24)
