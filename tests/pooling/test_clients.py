"""The HTTP routes, the asyncio client and the command line, and what each refuses."""

import asyncio
import json

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.http.conftest import openai_client
from tests.pooling.conftest import LONG, TEXTS, scores, vectors
from tests.support.http_client import CHAT, Call, body_for
from tests.support.servers import refused, run_command
from tokenwire import AsyncClient

QUERY = "passport renewal"


@pytest.fixture(scope="module")
def embedder(served):
    server, folder = served("transformers", "embed")
    return server, pytest.approx(SentenceTransformer(str(folder)).encode(TEXTS), abs=1e-4)


@pytest.fixture(scope="module")
def reranker(served):
    server, folder = served("transformers", "rerank")
    return server, CrossEncoder(str(folder)).predict([(QUERY, text) for text in TEXTS])


def test_the_openai_sdk(embedder, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    server, expected = embedder
    for strict, options in ((False, {}), (True, {"encoding_format": "float"})):
        create = openai_client(server, strict=strict).embeddings.create
        answer = create(model="mini", input=TEXTS, user="me", **options)
        assert np.array([each.embedding for each in answer.data]) == expected
        assert [each.index for each in answer.data] == list(range(len(TEXTS)))
        assert answer.usage.total_tokens == server.client.embed(TEXTS).usage.total_tokens
    [one] = create(
        model="mini", input=LONG, dimensions=8, extra_body={"truncate": True}, **options
    ).data
    assert (len(one.embedding), np.linalg.norm(one.embedding)) == (8, pytest.approx(1))


@pytest.mark.parametrize("documents", [TEXTS, [{"text": text} for text in TEXTS]])
def test_reranking_over_http(reranker, documents):
    server, expected = reranker
    body = {"model": "mini", "query": QUERY, "documents": documents, "top_n": 3}
    results = Call(server, "/v1/rerank", body).json["results"]
    assert results == [
        {
            "index": index,
            "relevance_score": pytest.approx(expected[index], abs=1e-4),
            "document": {"text": TEXTS[index]},
        }
        for index in np.argsort(-expected)[:3]
    ]
    brief = Call(server, "/v1/rerank", body | {"return_documents": False}).json["results"]
    assert brief[0].keys() == {"index", "relevance_score"}


def test_an_http_error_names_the_callers_field(embedder, reranker):
    embed, rerank = (embedder[0], "/v1/embeddings"), (reranker[0], "/v1/rerank")
    for (server, path), body, param, words in (
        (embed, {}, "input", "is required"),
        (embed, {"input": []}, "input", "is empty"),
        (embed, {"input": ["a", None]}, "input", "input[1]"),
        (embed, {"input": [[1, 2]]}, "input", "check_embedding_ctx_length"),
        (embed, {"input": ["a", LONG]}, "input[1]", "maximum context length is 256"),
        (embed, {"input": "a", "dimensions": 385}, "dimensions", "from 1 to 384"),
        (embed, {"input": "a", "encoding_format": "int8"}, "encoding_format", "float, base64"),
        (embed, {"input": "a", "truncate_prompt_tokens": 9}, "truncate_prompt_tokens", "-1"),
        (rerank, {"query": "", "documents": ["a"]}, "query", "is empty"),
        (rerank, {"query": "a", "documents": ["a", LONG]}, "documents[1]", "set truncate"),
        (rerank, {"query": "a", "documents": [{"image": "a"}]}, "documents[0].text", "required"),
        ((reranker[0], embed[1]), {"input": "a"}, None, "is a reranker"),
        ((embedder[0], CHAT), body_for(CHAT), None, "is an embedding model"),
    ):
        call = Call(server, path, body)
        assert (call.status, call.error["param"]) == (400, param)
        assert words in call.error["message"]
    assert Call(*embed, {"input": "a", "model": "other"}).status == 404


def test_bad_fields_over_grpc(embedder, reranker):
    embed, rerank = embedder[0].client.embed, reranker[0].client.rerank
    for call, reason, field in (
        (lambda: embed([]), "INVALID_FIELD", "inputs"),
        (lambda: embed([""] * 2049), "LIMIT_EXCEEDED", "inputs"),
        (lambda: embed("a", dimensions=0), "INVALID_FIELD", "dimensions"),
        (lambda: embed("a", request_id="a" * 129), "LIMIT_EXCEEDED", "request_id"),
        (lambda: rerank("a", []), "INVALID_FIELD", "texts"),
        (lambda: rerank("a", ["b"], top_n=0), "INVALID_FIELD", "top_n"),
    ):
        with refused("INVALID_ARGUMENT", reason, field):
            call()
    with pytest.raises(TypeError, match="unknown option 'top_n'"):
        embed("a", top_n=1)


def test_the_asyncio_client(embedder, reranker):
    async def calls():
        async with AsyncClient(embedder[0].target) as one, AsyncClient(reranker[0].target) as other:
            return await one.embed(TEXTS), await other.rerank(QUERY, TEXTS)

    embedded, ranked = asyncio.run(calls())
    assert vectors(embedded) == embedder[1]
    assert scores(ranked) == pytest.approx(reranker[1], abs=1e-4)


def test_the_embed_command(embedder, tmp_path):
    server, expected = embedder

    def embed(*arguments, **options):
        return run_command("embed", "--target", server.target, *arguments, **options)

    printed = embed(*TEXTS).stdout.splitlines()
    assert np.array(list(map(json.loads, printed))) == expected
    (file := tmp_path / "texts.txt").write_text("\r\n".join([*TEXTS[:3], TEXTS[4], ""]), "utf-16")
    assert embed("--file", file).stdout.splitlines() == [*printed[:3], printed[4]]
    failed = embed(stdin="a\n" * 69 + LONG)
    assert (failed.returncode, failed.stderr[:33]) == (1, "Error: text 70: makes an input of")


def test_the_rerank_command(reranker):
    server, expected = reranker
    printed = run_command("rerank", "--target", server.target, QUERY, *TEXTS).stdout
    rows = [line.split("\t") for line in printed.splitlines()]
    assert [(int(index), json.loads(text)) for _, index, text in rows] == [
        (index, TEXTS[index]) for index in np.argsort(-expected)
    ]
