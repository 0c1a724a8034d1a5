"""`--draft-model` on real servers: it changes no token, and an unfit model is refused."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import gguf_files
from tests.support.drafting import drafting_server, drafts_of
from tests.support.reference import Reference
from tests.support.schemas import SMALL, WORD, record
from tests.support.servers import eventually, tokens_of
from tests.support.tiny_models import VOCAB_SIZE
from tokenwire_backends import LoadError, LoadOptions
from tokenwire_backends.registry import choose_backend

PROMPT = [1, *range(300, 320)]
SAMPLED = {"temperature": 0.9, "seed": 4, "max_tokens": 40, "suppress_eos": True}
REQUESTS = [
    SAMPLED | {"top_k": 20, "top_p": 0.9, "n": 3},
    SAMPLED | {"logprobs": 2},
    SAMPLED | {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.3},
    SAMPLED | {"logit_bias": {400: 6, 401: 6}, "frequency_penalty": 1},
    SAMPLED | {"suppress_eos": False, "json_schema": record(fruit=WORD, count=SMALL)},
    SAMPLED | {"suppress_eos": False, "regex": "[a-z ]{60}"},
]


def blurred(folder, target):
    """Copy a model with a little noise, so that it guesses the original's token only mostly."""
    shutil.copytree(folder, target)
    weights, noise = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for each in weights.values():
        each *= 1 + 0.04 * torch.randn(each.shape, generator=noise)
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    return target


def answers(client):
    def answer(request):
        choices = client.complete(tokens=PROMPT, **request).choices
        return [(list(c.token_ids), [round(t.logprob, 3) for t in c.logprobs]) for c in choices]

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(answer, REQUESTS))


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_draft_model_changes_no_token(tiny_model, tmp_path, architecture):
    folder = tiny_model(architecture, tie_word_embeddings=False)
    with drafting_server(folder, no_speculation=True) as plain:
        expected = answers(plain.client)
    with drafting_server(folder, draft_model=str(blurred(folder, tmp_path / "draft"))) as server:
        client = server.client
        greedy = client.complete(tokens=PROMPT, temperature=0, max_tokens=40)
        Reference(folder).assert_greedy(PROMPT, greedy.token_ids, 40)
        assert answers(client) == expected
        whole = client.complete(tokens=PROMPT, **REQUESTS[2])
        held = {"resume_token": whole.choices[0].start.resume_token}
        held["token_ids"] = whole.token_ids[:13]
        rest = client.generate(tokens=PROMPT, resume=held, **REQUESTS[2])
        assert tokens_of(rest) == expected[2][0][0][13:]
        accepted, rejected = drafts_of(server, "model")
    assert min(accepted, rejected) > 20


@pytest.mark.parametrize("backend", ["transformers", "llama-cpp"])
def test_sampled_drafts_have_the_requests_own_noise(engines, gguf, backend):
    """With other noise, most of this model's guesses of its own tokens would be wrong."""
    engines.require(backend)
    with drafting_server(gguf, backend, draft_model=str(gguf)) as server:
        for request in REQUESTS[:4]:
            server.client.complete(tokens=PROMPT, **request | {"temperature": 1.5})
        accepted, rejected = drafts_of(server, "model")
    assert (accepted > 150, rejected) == (True, 0)


def test_the_flag_and_each_drafters_metrics(engines, gguf):
    flags = ("--draft-model", gguf, "--metrics-listen=127.0.0.1:0")
    with engines.serve("gguf", gguf, *flags) as server:
        server.client.complete(tokens=PROMPT, temperature=0, logit_bias={9: 100}, max_tokens=60)
        name = "tokenwire_draft_tokens_total"
        eventually(lambda: server.metrics()(name, drafter="ngram", outcome="accepted"))
        metrics = server.metrics()
    assert {each.labels["drafter"] for each in metrics.samples(name)} == {
        "grammar",
        "ngram",
        "model",
    }
    assert metrics(name, outcome="accepted") == metrics("tokenwire_accepted_draft_tokens_total")


def refusal(model, draft, **options):
    with pytest.raises(LoadError) as caught:  # noqa: PT012
        options = LoadOptions(model=str(model), draft_model=str(draft), **options)
        choose_backend("auto", options)[1].load_model()
    return str(caught.value)


def test_a_model_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "draft")
    (folder / "tokenizer.model").unlink()
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["e"], ids["t"] = ids["t"], ids["e"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    message = refusal(tiny_model(), folder)
    assert "another vocabulary" in message
    assert f"token {min(ids['e'], ids['t'])} is" in message


@pytest.mark.parametrize(("own", "other"), [(640, 704), (704, 640)])
def test_unused_tokens_at_the_end_may_differ(tiny_model, own, other):
    folder = tiny_model(vocab_size=own)
    with drafting_server(folder, draft_model=str(tiny_model(vocab_size=other))) as server:
        answer = server.client.complete(tokens=[*PROMPT, own - 1], temperature=0, max_tokens=20)
        assert drafts_of(server, "model").rejected
    with drafting_server(folder, no_speculation=True) as plain:
        alone = plain.client.complete(tokens=[*PROMPT, own - 1], temperature=0, max_tokens=20)
    assert answer.token_ids == alone.token_ids


def test_what_cannot_draft_is_named(tiny_model, gguf, tmp_path):
    assert "--no-speculation" in refusal(gguf, gguf, no_speculation=True)
    assert refusal(gguf, tmp_path / "missing.gguf").startswith("--draft-model: ")
    assert "cannot take back" in refusal(gguf, tiny_model("bloom"))
    rwkv = gguf_files.save_rwkv6(tmp_path / "rwkv.gguf", tiny_model(), VOCAB_SIZE)
    assert refusal(gguf, rwkv).startswith("--draft-model: the transformers backend cannot serve")
    assert f"{rwkv} cannot take back" in refusal(rwkv, gguf)
