"""Embedding models and rerankers. Expected values come from sentence-transformers."""

from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest

from tests.support import tiny_encoders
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


def vectors(response):
    return np.array([embedding.values for embedding in response.embeddings])


def scores(response):
    return [rank.score for rank in sorted(response.ranks, key=lambda rank: rank.index)]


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
            # A GGUF file does not hold the length that its model was trained on.
            model, options = artifacts.gguf_model("f32", name), [*options, "--context-length", 256]
        elif backend == "llama-cpp":  # It cannot serve a BERT reranker.
            folder = tmp_path_factory.mktemp("reranker")
            tiny_encoders.save_reranker(folder, unigram_folder, "xlm-roberta")
            artifacts.convert_to_gguf(folder, model := folder / "model.gguf", "f32")
        return stack.enter_context(engines.serve(backend, model, *options)), folder

    with ExitStack() as stack:
        yield start
