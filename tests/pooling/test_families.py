"""Each architecture and each of sentence-transformers' modules, on each execution path."""

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.pooling.conftest import TEXTS, assert_embeds_alike, assert_reranks_alike, edit, vectors
from tests.support.paths import torch_alone
from tests.support.servers import refused
from tests.support.tiny_encoders import WIDTH, save_embedder, save_reranker
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.loading.checkpoint import Checkpoint
from tools import artifacts

PROMPTS = {"query": "Represent this question: ", "document": "passage: "}


@pytest.mark.parametrize(
    ("architecture", "path"),
    [
        *((name, "compiled") for name in ("bert", "xlm-roberta", "distilbert", "modernbert")),
        *((name, "compiled") for name in ("qwen3", "gemma3_text")),
        *((name, "serial") for name in ("mpnet", "deberta-v2", "t5")),
    ],
)
def test_an_architecture_embeds_and_reranks(serve, tmp_path, unigram_folder, architecture, path):
    client = serve(folder := save_embedder(tmp_path / "embedder", unigram_folder, architecture))
    assert_embeds_alike(client, folder)
    assert client.get_model().execution_path == path
    if architecture != "t5":  # Its classifier needs its decoder.
        folder = save_reranker(tmp_path / "reranker", unigram_folder, architecture)
        assert_reranks_alike(serve(folder), folder)


@pytest.mark.parametrize("architecture", ["xlm-roberta", "modernbert", "qwen3"])
def test_on_torch_alone(serve, tmp_path, unigram_folder, architecture):
    with torch_alone():
        client = serve(folder := save_embedder(tmp_path, unigram_folder, architecture))
    assert_embeds_alike(client, folder)
    assert client.get_model().execution_path == "uncompiled"


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_prompts(serve, tmp_path, unigram_folder, include_prompt):
    pooling = {
        "pooling_mode": modules.Pooling.POOLING_MODES[::-1],
        "include_prompt": include_prompt,
    }
    options = {"prompts": PROMPTS, "default_prompt_name": "document"}
    client = serve(save_embedder(tmp_path, unigram_folder, "bert", pooling=pooling, **options))
    assert client.get_model().prompts == PROMPTS
    assert_embeds_alike(client, tmp_path)
    assert_embeds_alike(client, tmp_path, prompt_name="query")
    bare = SentenceTransformer(str(tmp_path)).encode(TEXTS, prompt="")
    assert vectors(client.embed(TEXTS, prompt_name="")) == pytest.approx(bare, abs=1e-4)
    with refused("INVALID_ARGUMENT", "INVALID_FIELD", "prompt_name") as caught:
        client.embed("a", prompt_name="title")
    assert "this model has document, query" in caught.value.message


def test_dense_layers_and_the_fingerprint(serve, tmp_path, unigram_folder):
    torch.manual_seed(1)
    linear = {"bias": False, "activation_function": torch.nn.Identity()}
    later = modules.Dense(WIDTH, 80), modules.Dense(80, 24, **linear), modules.Normalize()
    client = serve(save_embedder(tmp_path, unigram_folder, "bert", *later))
    assert_embeds_alike(client, tmp_path)
    assert client.get_model().dimensions == 24
    edit(tmp_path / "1_Pooling/config.json", pooling_mode="cls")
    assert serve(tmp_path).get_model().fingerprint != client.get_model().fingerprint


def test_int8_stays_close(serve):
    folder = artifacts.hub_model(artifacts.EMBEDDING_MODEL)
    client = serve(folder, quantize="int8")
    similarity = vectors(client.embed(TEXTS)) * SentenceTransformer(str(folder)).encode(TEXTS)
    assert similarity.sum(1).min() > 0.999
    assert (client.get_model().quantization, client.get_model().fallbacks) == ("int8", [])


def test_files_that_cannot_be_followed_are_named(tmp_path, unigram_folder):
    def refusal(folder):
        with pytest.raises(LoadError) as caught:
            Checkpoint(LoadOptions(model=str(folder)))
        return str(caught.value)

    assert "3 labels" in refusal(save_reranker(tmp_path / "a", unigram_folder, "bert", labels=3))
    folder = save_embedder(tmp_path / "b", unigram_folder, "bert", modules.LayerNorm(WIDTH))
    assert "has a LayerNorm module" in refusal(folder)
    folder = save_embedder(tmp_path / "c", unigram_folder, "bert")
    edit(folder / "1_Pooling/config.json", pooling_mode="median")
    assert "pooling mode median" in refusal(folder)
    (folder / "1_Pooling/config.json").unlink()
    assert "lacks 1_Pooling/config.json" in refusal(folder)
    (folder / "modules.json").write_text("[{")
    assert "modules.json" in refusal(folder)


def test_options_that_would_be_ignored_are_refused(serve, tmp_path, unigram_folder):
    folder = save_embedder(tmp_path, unigram_folder, "xlm-roberta")
    for options, complaint in (
        ({"cache_tokens": 64}, "--cache-tokens is for a model that generates"),
        ({"kv_dtype": "int8"}, "--kv-dtype is for a model that generates"),
        ({"settings": {"stop": ("a",)}}, "--stop is for a model that generates"),
        ({"context_length": 257}, "above the model's window; use 256"),
    ):
        with pytest.raises(LoadError, match=complaint):
            serve(folder, **options)
