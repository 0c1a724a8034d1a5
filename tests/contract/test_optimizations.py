"""The prefix cache and speculation, which must change nothing but the work."""

import operator
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.reference import user
from tests.support.schemas import SMALL, WORD, record
from tests.support.servers import eventually

GREEDY = {"temperature": 0, "max_tokens": 6}
# vLLM and ExLlamaV2 share whole pages only.
LONG = "The lighthouse keeper wrote down each ship that passed, with its flag and its cargo. " * 18
LIST = "1. red apples and green pears\n2. red apples and green pears\n3. red apples and"


@pytest.fixture
def caching(engines):
    return "--no-prefix-cache" not in engines.flags


def test_cached_tokens_are_true_and_the_answer_is_the_same(client, reference, backend, caching):
    opening = reference.ids(f"Alpha. {LONG}")[:300]
    first, second = ([*opening, *reference.ids(end)] for end in (" Then a storm", " At last"))
    cold, warm = (client.complete(tokens=prompt, **GREEDY) for prompt in (first, second))
    reference.assert_greedy(second, warm.token_ids, 6)
    assert (cold.usage.cached_tokens, warm.usage.prompt_tokens) == (0, len(second))
    if not caching:
        assert warm.usage.cached_tokens == 0
    elif backend in ("vllm", "exllamav2"):
        assert 0 < warm.usage.cached_tokens <= 300
    else:
        assert warm.usage.cached_tokens == 300


def test_a_salt_keeps_a_prefix_to_its_owner(client, caching):
    if "cache_salt" not in client.get_model().capabilities:
        pytest.skip("this engine cannot partition its cache")
    prompt, salt = client.tokenize(LONG).token_ids[:200], secrets.token_hex()
    salts = (salt, f"{salt}!", salt)
    usages = [client.complete(tokens=prompt, cache_salt=s, max_tokens=1).usage for s in salts]
    assert [bool(usage.cached_tokens) for usage in usages] == [False, False, caching]


def test_callers_and_turns_that_share_a_system_prompt(client, reference):
    def converse(name):
        chat = [{"role": "system", "content": f"Beta. {LONG[:300]}"}, *user(f"I am {name}.")]
        first = client.complete(messages=chat, **GREEDY)
        longer = [*chat, first.message, *user("Who am I?")]
        return [(chat, first), (longer, client.complete(messages=longer, **GREEDY))]

    with ThreadPoolExecutor(3) as pool:
        for turns in list(pool.map(converse, ("Ada", "Bo", "Cy"))):
            for chat, answer in turns:
                reference.assert_greedy(chat, answer.token_ids, 6)


def test_an_answer_that_copies_its_prompt(client, reference):
    answer = client.complete(LIST, temperature=0, max_tokens=40)
    reference.assert_greedy(LIST, answer.token_ids, 40)


def test_the_switches_change_no_token(server, engines, chat_model, backend, exact):
    if backend not in ("transformers", "llama-cpp", "gguf") or engines.flags:
        pytest.skip("the switches are compared once, on the shared batch loop")
    requests = [
        {"prompt": LIST, "temperature": 0.4, "frequency_penalty": 0.01, "logprobs": 1},
        {"prompt": LIST, "temperature": 0.7, "n": 3, "stop": "6."},
        {"prompt": LIST, "json_schema": record(fruit=WORD, count=SMALL)},
        {"prompt": LIST, "temperature": 0, "logit_bias": {300: 100}},
    ]

    def answers(client):
        calls = [client.complete(**request, seed=2, max_tokens=32) for request in requests]
        return [list(choice.token_ids) for call in calls for choice in call.choices]

    def savings(metrics):
        return [metrics(f"tokenwire_{kind}_tokens_total") for kind in ("cached", "accepted_draft")]

    before, optimized = savings(server.metrics()), answers(server.client)
    eventually(lambda: all(map(operator.gt, savings(server.metrics()), before)))
    flags = ("--no-prefix-cache", "--no-speculation", "--context-length=256")
    flags += ("--metrics-listen=127.0.0.1:0",)
    with engines.serve(backend, chat_model(backend), *flags) as plain:
        assert answers(plain.client) == optimized
        assert savings(plain.metrics()) == [0, 0]
