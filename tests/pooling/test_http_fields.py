"""Other servers' fields for embedding and reranking have their effect, or are refused."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support import tiny_encoders
from tests.support.http_client import Call
from tests.support.servers import ServerThread
from tokenwire_backends import LoadOptions
from tokenwire_backends.registry import create_backend
from tools.ports import free_port

TEXT, OTHER = "How do I renew a passport?", "A cat sits on the mat."
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"


def serving(folder):
    backend = create_backend("transformers", LoadOptions(model=str(folder), device="cpu"))
    return ServerThread(backend, http_listen=(f"127.0.0.1:{free_port()}",))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory, unigram_folder):
    prompts = {"query": "ask: ", "document": "", "passage": "text: ", "clustering": "group: "}
    folder = tmp_path_factory.mktemp("prompted")
    tiny_encoders.save_embedder(folder, unigram_folder, "xlm-roberta", prompts=prompts)
    with serving(folder) as server:
        yield server, SentenceTransformer(str(folder))


def test_other_names_of_an_embeddings_options(embedder):
    server, reference = embedder
    for fields, options in (
        ({"input_type": "query"}, {"prompt": "ask: "}),
        ({"input_type": "search_query"}, {"prompt": "ask: "}),
        ({"input_type": "passage"}, {"prompt": "text: "}),
        ({"task": "retrieval.passage"}, {"prompt": "text: "}),
        ({"input_type": "document"}, {"prompt": "text: "}),
        ({"task": "retrieval.query"}, {"prompt": "ask: "}),
        ({"task": "clustering"}, {"prompt": "group: "}),
        ({"task": "embed", "truncation_direction": "Right", "embed_dtype": "float32"}, {}),
        ({"use_activation": True}, {"normalize_embeddings": True}),
        ({"embd_normalize": 2}, {"normalize_embeddings": True}),
        ({"output_dimension": 8}, {"truncate_dim": 8}),
    ):
        [item] = Call(server, EMBEDDINGS, {"input": TEXT, **fields}).json["data"]
        expected = reference.encode(TEXT, **options)
        assert np.array(item["embedding"]) == pytest.approx(expected, abs=1e-4), fields


def test_what_would_change_a_vector_is_refused(embedder):
    for fields in (
        {"input_type": "image"},
        {"task": "token_embed"},
        {"prompt_name": "passage", "input_type": "query"},
        {"truncation_direction": "Left"},
        {"truncation_side": "left"},
        {"add_special_tokens": False},
        {"embed_dtype": "float16"},
        {"embd_normalize": 1},
        {"images": ["AAAA"]},
    ):
        call = Call(embedder[0], EMBEDDINGS, {"input": TEXT, **fields})
        assert (call.status, call.error["param"]) == (400, [*fields][-1])


def test_a_model_with_no_prompts_that_cuts_the_start(tmp_path, unigram_folder):
    tiny_encoders.save_embedder(tmp_path, unigram_folder, "xlm-roberta")
    for name, values in (
        ("tokenizer_config.json", {"truncation_side": "left"}),
        ("config_sentence_transformers.json", {"prompts": {}}),
    ):
        path = tmp_path / name
        path.write_text(json.dumps(json.loads(path.read_text()) | values))
    body = {"input": f"{TEXT} " * 200 + OTHER, "truncate": True}
    expected = SentenceTransformer(str(tmp_path)).encode(body["input"])
    with serving(tmp_path) as server:
        for fields in (
            {"input_type": "query"},
            {"input_type": "search_document"},
            {"truncation_direction": "Left"},
            {"truncation_side": "left"},
        ):
            [item] = Call(server, EMBEDDINGS, body | fields).json["data"]
            assert np.array(item["embedding"]) == pytest.approx(expected, abs=1e-4), fields
        for name, value in (("truncation_direction", "Right"), ("input_type", "image")):
            call = Call(server, EMBEDDINGS, body | {name: value})
            assert (call.status, call.error["param"]) == (400, name)


def test_other_names_of_a_rerankers_options(tmp_path, unigram_folder):
    tiny_encoders.save_reranker(tmp_path, unigram_folder, "xlm-roberta")
    pairs = [("passport", TEXT), ("passport", OTHER)]
    logits = CrossEncoder(str(tmp_path)).predict(pairs, activation_fn=torch.nn.Identity())
    body = {"query": "passport", "texts": [TEXT, OTHER], "top_k": 1, "return_text": False}
    with serving(tmp_path) as server:
        results = Call(server, RERANK, body | {"use_activation": False}).json["results"]
        best = {"index": logits.argmax(), "relevance_score": pytest.approx(logits.max(), abs=1e-4)}
        assert results == [best]
        call = Call(server, RERANK, body | {"instruction": "Prefer short texts."})
        assert (call.status, call.error["param"]) == (400, "instruction")
