"""Each architecture and each of sentence-transformers' modules, on each execution path."""

import json
import shutil
from contextlib import ExitStack

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.pooling.conftest import LONG, TEXTS, scores, vectors
from tests.support.servers import ServerThread, refused, run_command
from tests.support.tiny_encoders import WIDTH, save_embedder, save_reranker
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.registry import create_backend
from tools import artifacts

MIXED = [*TEXTS, LONG]
PROMPTS = {"query": "Represent this question: ", "document": "passage: "}


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(model, backend="transformers", settings=None, **options):
            options = LoadOptions(model=str(model), device="cpu", **options)
            server = ServerThread(create_backend(backend, options), **settings or {})
            if server.exit_status.done():
                server.exit_status.result()
            return stack.enter_context(server).client

        yield start


def assert_embeds_alike(client, folder, **options):
    expected = SentenceTransformer(str(folder)).encode(MIXED, **options)
    actual = vectors(client.embed(MIXED, truncate=True, **options))
    assert actual == pytest.approx(expected, abs=1e-4)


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
        expected = CrossEncoder(str(folder)).predict([("A licence", text) for text in MIXED])
        actual = scores(serve(folder).rerank("A licence", MIXED, truncate=True))
        assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("architecture", ["xlm-roberta", "modernbert", "qwen3"])
def test_without_a_compiler(serve, tmp_path, unigram_folder, monkeypatch, architecture):
    monkeypatch.setenv("CXX", "no-such-compiler")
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


def test_a_decoder_embeds_on_llama_cpp(serve, tmp_path, tiny_model):
    # With a chat template, sentence-transformers would lay each text out as a message.
    plain = {"pad_token": "<unk>", "chat_template": None}
    encoder = modules.Transformer(str(tiny_model()), processor_kwargs=plain)
    layers = [encoder, modules.Pooling(256, "lasttoken"), modules.Normalize()]
    SentenceTransformer(modules=layers).save(str(tmp_path), create_model_card=False)
    shutil.copy(tiny_model() / "tokenizer.model", tmp_path)
    artifacts.convert_to_gguf(tmp_path, gguf := tmp_path / "model.gguf", "f32")
    # The converter records no pooling for this architecture.
    client = serve(gguf, "llama-cpp", engine_args={"pooling_type": "last"})
    texts = [*TEXTS[:2], TEXTS[5]]
    for _ in range(2):  # The first call's KV must not reach the second.
        expected = SentenceTransformer(str(tmp_path)).encode(texts)
        assert vectors(client.embed(texts)) == pytest.approx(expected, abs=1e-4)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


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
        ({"settings": {"stop": ("a",)}}, "--stop is for a model that generates"),
        ({"context_length": 257}, "above the model's window; use 256"),
    ):
        with pytest.raises(LoadError, match=complaint):
            serve(folder, **options)


def test_llama_cpp_refuses_a_reranker_whose_scores_it_would_get_wrong(tmp_path):
    artifacts.convert_to_gguf(artifacts.hub_model(artifacts.RERANKER), tmp_path / "a.gguf", "f16")
    result = run_command("serve", tmp_path / "a.gguf", "--listen", "127.0.0.1:0")
    assert result.returncode == 1
    assert "wrong scores for BERT rerankers" in result.stderr
