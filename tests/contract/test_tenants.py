"""Two tenants on a real engine."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines import ON_GGUF
from tests.support.reference import Reference
from tests.support.servers import eventually, tokens_of
from tests.support.tenants import clients_of, write_tenants


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model("llama", max_position_embeddings=1024)


@pytest.fixture(scope="module")
def two_tenants(engines, backend, tiny_model, folder, tmp_path_factory):
    file = write_tenants(tmp_path_factory.mktemp("tenants") / "tenants.toml", a={}, b={})
    is_gguf = backend in ON_GGUF
    model = tiny_model("llama", "llama-cpp", max_position_embeddings=1024) if is_gguf else folder
    options = ("--tenants", file, "--max-concurrent", 1, "--metrics-listen", "127.0.0.1:0")
    with engines.serve(backend, model, *options) as server, clients_of(server) as client:
        yield server, client


def test_tenants_share_no_prefix(two_tenants, engines):
    _, client = two_tenants
    prompt = [1, *range(200, 600)]
    usages = [client(name).complete(tokens=prompt, max_tokens=1).usage for name in "abab"]
    caching = "--no-prefix-cache" not in engines.flags
    assert [bool(usage.cached_tokens) for usage in usages] == [False, False, caching, caching]


def test_answers_that_take_turns_on_one_slot_are_the_models_own(two_tenants, folder):
    server, client = two_tenants
    prompts, options = {"a": [1, 300], "b": [1, 400]}, {"temperature": 0, "repetition_penalty": 1.3}

    def ask(name):
        lengths = {"min_tokens": 400, "max_tokens": 400}
        return tokens_of(client(name).generate(tokens=prompts[name], **lengths, **options))

    def answers_if_they_met():
        with ThreadPoolExecutor(2) as pool:
            answers = list(pool.map(ask, prompts))
        return server.metrics()("tokenwire_preemptions_total") and answers

    answers = eventually(answers_if_they_met)
    reference = Reference(folder)
    for prompt, answer in zip(prompts.values(), answers, strict=True):
        reference.assert_greedy(prompt, answer, 400, repetition_penalty=1.3, min_new_tokens=400)
