"""Embedding models and rerankers. Expected values come from sentence-transformers."""

import json
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer

from tests.support import tiny_encoders
from tests.support.servers import ServerThread
from tokenwire_backends import LoadOptions
from tokenwire_backends.registry import create_backend
from tools import artifacts

TEXTS = [
    "A cat sits on the mat.",
    "How do I renew a passport?",
    "",
    "  Tabs\tand\nnewlines, with [SEP] and </s> among them.  ",
    "Naïve café, 你好 🙂",
    "You must give any other recipients of the Work a copy of this License. " * 4,
    "x",
    "Passports are renewed by post or online, and it takes about three weeks.",
]
LONG = "The licence is perpetual, worldwide and free of charge. " * 70
MIXED = [*TEXTS, LONG]
QUERY = "How long does it take to get a new passport?"


def vectors(response):
    return np.array([embedding.values for embedding in response.embeddings])


def scores(response):
    return [rank.score for rank in sorted(response.ranks, key=lambda rank: rank.index)]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_embeds_alike(client, folder, *, trusted=False, **options):
    expected = SentenceTransformer(str(folder), trust_remote_code=trusted).encode(MIXED, **options)
    actual = vectors(client.embed(MIXED, truncate=True, **options))
    assert actual == pytest.approx(expected, abs=1e-4)


def assert_reranks_alike(client, folder, **options):
    expected = CrossEncoder(str(folder)).predict([(QUERY, text) for text in MIXED], **options)
    actual = scores(client.rerank(QUERY, MIXED, truncate=True, **options))
    assert actual == pytest.approx(expected, abs=1e-4)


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


@pytest.fixture(scope="session")
def byte_level_folder(tmp_path_factory):
    """Give a tokenizer of Qwen's kind that has "yes" and "no", and that the converter knows."""
    folder = tmp_path_factory.mktemp("byte-level")
    tokenizer = AutoTokenizer.from_pretrained(artifacts.hub_tokenizer(), model_max_length=256)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def unigram_folder(tmp_path_factory):
    return tiny_encoders.train_tokenizer(tmp_path_factory.mktemp("unigram"))


@pytest.fixture(scope="session")
def served(engines, tmp_path_factory, unigram_folder):
    """Give a backend's one server for `embed` or `rerank`, and the folder of its model."""

    @cache
    def start(backend, task):
        name = artifacts.EMBEDDING_MODEL if task == "embed" else artifacts.RERANKER
        model = folder = artifacts.hub_model(name)
        options = ["--http-listen", "127.0.0.1:0", "--served-name", "mini"]
        if backend == "llama-cpp" and task == "embed":
            model, options = artifacts.gguf_model("f32", name), [*options, "--original", folder]
        elif backend == "llama-cpp":  # It cannot serve a BERT reranker.
            folder = tmp_path_factory.mktemp("reranker")
            tiny_encoders.save_reranker(folder, unigram_folder, "xlm-roberta")
            artifacts.convert_to_gguf(folder, model := folder / "model.gguf", "f32")
        return stack.enter_context(engines.serve(backend, model, *options)), folder

    with ExitStack() as stack:
        yield start
