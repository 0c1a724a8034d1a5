"""What `EmbeddingService` promises on every engine."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.pooling.conftest import LONG, QUERY, TEXTS, scores, vectors
from tests.support.engines import documented_capabilities
from tests.support.reference import user
from tests.support.servers import refused

close = partial(pytest.approx, abs=1e-4)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("backend", metafunc.config.engines.names, scope="session")


@cache
def load(kind, folder):
    return kind(str(folder), device="cpu")


@pytest.fixture
def embedder(served, backend):
    server, folder = served(backend, "embed")
    return server.client, load(SentenceTransformer, folder)


@pytest.fixture
def reranker(served, backend):
    server, folder = served(backend, "rerank")
    return server.client, load(CrossEncoder, folder)


def test_vectors_alone_and_in_a_mixed_batch(embedder):
    client, reference = embedder
    expected = reference.encode(TEXTS)
    assert np.concatenate([vectors(client.embed(text)) for text in TEXTS]) == close(expected)
    response = client.embed(TEXTS)
    assert vectors(response) == close(expected)
    tokens = sum(map(len, reference.tokenizer(TEXTS).input_ids))
    assert (response.usage.prompt_tokens, response.usage.total_tokens) == (tokens, tokens)
    with ThreadPoolExecutor(16) as callers:
        together = np.concatenate(list(map(vectors, callers.map(client.embed, TEXTS * 4))))
    assert together == close(np.tile(expected, (4, 1)))


def test_normalizing_and_dimensions(embedder):
    client, reference = embedder
    raw = SentenceTransformer(modules=list(reference)[:2]).encode(TEXTS)
    assert vectors(client.embed(TEXTS, normalize=False)) == close(raw)
    short = reference.encode(TEXTS, truncate_dim=64, normalize_embeddings=True)
    assert vectors(client.embed(TEXTS, dimensions=64)) == close(short)


def test_a_long_text_is_cut_only_on_request(embedder):
    client, reference = embedder
    length = len(reference.tokenizer(LONG).input_ids)
    with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG", "inputs[1]") as caught:
        client.embed(["short", LONG])
    assert caught.value.metadata == {"prompt_tokens": str(length), "context_length": "256"}
    response = client.embed(["short", LONG], truncate=True)
    assert vectors(response) == close(reference.encode(["short", LONG]))
    assert response.truncated_tokens == length - 256


def test_the_model_describes_itself_and_tokenizes(embedder, backend):
    client, reference = embedder
    model = client.get_model()
    assert (model.dimensions, model.context_length, model.limits.inputs) == (384, 256, 2048)
    assert set(model.capabilities) == {"embed", "token_counts", "tokenize"}
    assert {"embed", "rerank"} <= documented_capabilities(backend)
    assert not model.fallbacks
    assert client.embed("a").fingerprint == model.fingerprint
    ids = client.tokenize(LONG).token_ids
    assert ids == reference.tokenizer(LONG).input_ids
    assert client.detokenize(ids[:5]).strip() == "the licence is perpetual"


def test_scores_alone_and_in_a_mixed_batch(reranker):
    client, reference = reranker
    pairs = [(QUERY, text) for text in TEXTS]
    expected = reference.predict(pairs)
    assert [scores(client.rerank(QUERY, [text]))[0] for text in TEXTS] == close(expected)
    response = client.rerank(QUERY, TEXTS)
    assert scores(response) == close(expected)
    assert [rank.index for rank in response.ranks] == list(np.argsort(-expected))
    best = client.rerank(QUERY, TEXTS, top_n=2).ranks
    assert [rank.index for rank in best] == list(np.argsort(-expected)[:2])
    logits = reference.predict(pairs, activation_fn=torch.nn.Identity())
    assert scores(client.rerank(QUERY, TEXTS, raw_scores=True)) == close(logits)


def test_a_long_pair_loses_the_end_of_its_longer_side(reranker):
    client, reference = reranker
    with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG", "texts[1]"):
        client.rerank(QUERY, ["short", LONG])
    with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG", "query"):
        client.rerank(LONG, ["short"])
    texts = ["short", LONG, LONG[40:], LONG + "and more"]
    for query in (QUERY, LONG):
        expected = reference.predict([(query, text) for text in texts])
        assert scores(client.rerank(query, texts, truncate=True)) == close(expected)


def test_a_model_refuses_what_it_cannot_do(embedder, reranker):
    for (client, _), kind, other in (
        (embedder, "an embedding model", lambda client: client.rerank("a", ["b"])),
        (reranker, "a reranker", lambda client: client.embed("a")),
    ):
        for call in (
            other,
            lambda client: client.complete("a"),
            lambda client: list(client.generate(messages=user("a"))),
            lambda client: client.score("a", candidates=["b"]),
            lambda client: client.tokenize(messages=user("a")),
        ):
            with refused("UNIMPLEMENTED", "UNSUPPORTED") as caught:
                call(client)
            assert f"mini is {kind}" in caught.value.message
