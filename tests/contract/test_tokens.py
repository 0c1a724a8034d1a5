"""The tokens are the model's own, whoever else is in the batch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.soak import costly
from tests.support.reference import Reference, user
from tests.support.servers import refused

STORY = "Once upon a time"
PROMPTS = [
    (STORY, 24),
    (user("What is the capital of France?"), 24),
    ("def fibonacci(n):\n", 20),
    ("日本の首都は", 7),
    # This prompt is longer than one step's budget, so its prefill is chunked.
    (" ".join(f"Item {number} is in stock." for number in range(68)), 12),
    ([{"role": "system", "content": "Answer in French."}, *user("Say hello.")], 16),
]


def as_input(prompt):
    return {"prompt": prompt} if isinstance(prompt, str) else {"messages": prompt}


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call(), calls))


@pytest.mark.parametrize(("prompt", "length"), PROMPTS, ids=range(len(PROMPTS)))
def test_greedy_equals_plain_transformers(client, reference, prompt, length):
    chunks = list(client.generate(**as_input(prompt), temperature=0, max_tokens=length))
    tokens = [token for chunk in chunks for token in chunk.token_ids]
    reference.assert_greedy(prompt, tokens, length)
    assert "".join(chunk.text for chunk in chunks) == reference.text(tokens)


def test_greedy_equals_plain_transformers_in_a_mixed_batch(client, reference):
    def ask(prompt, length):
        return lambda: client.complete(**as_input(prompt), temperature=0, max_tokens=length)

    noise = [lambda: client.complete("Noise", temperature=1.5, top_k=50, max_tokens=30)] * 4
    answers = together(*[ask(*case) for case in PROMPTS], *noise)
    for (prompt, length), answer in zip(PROMPTS, answers, strict=False):
        reference.assert_greedy(prompt, answer.token_ids, length)
        assert answer.text == reference.text(answer.token_ids)


def test_greedy_equals_plain_transformers_beside_slow_work(client, reference):
    """An engine on a CPU loses a thread and gets it back while these answers are written."""
    with ThreadPoolExecutor(1) as pool:
        slow, answers = pool.submit(client.complete, "Go", **costly.SLOW), set()
        while not (answers and slow.done()):
            answers.add(tuple(client.complete(STORY, temperature=0, max_tokens=12).token_ids))
    for tokens in answers:
        reference.assert_greedy(STORY, list(tokens), 12)
    with refused("INVALID_ARGUMENT", "LIMIT_EXCEEDED"):
        slow.result()


def test_a_request_joins_and_leaves_a_running_batch(client, server):
    if client.get_model().limits.max_concurrent == 1:
        pytest.skip("this engine runs one request at a time here")
    long = client.generate(STORY, suppress_eos=True, request_id="outlasts")
    next(long)
    assert client.complete("Hi", max_tokens=3, suppress_eos=True).usage.completion_tokens == 3
    long.close()
    assert server.logged("outlasts")["status"] == "CANCELLED"


def test_answers_that_outgrow_the_cache_are_recomputed_exactly(tiny_server, tiny_model):
    reference = Reference(tiny_model())
    prompts = [[1, *range(300 + n, 320 + 2 * n)] for n in range(8)]
    options = {"temperature": 0, "max_tokens": 80, "suppress_eos": True}
    answers = together(
        *[lambda ids=ids: tiny_server.client.complete(tokens=ids, **options) for ids in prompts]
    )
    for ids, answer in zip(prompts, answers, strict=True):
        reference.assert_greedy(ids, answer.token_ids, 80, suppress_tokens=[2])


@pytest.mark.usefixtures("exact")
def test_a_seed_gives_the_same_tokens_alone_and_beside_seven_others(client):
    def ask(seed):
        return lambda: client.complete(STORY, seed=seed, max_tokens=20, min_tokens=20).token_ids

    alone = ask(7)()
    crowd = together(*map(ask, range(8)))
    assert crowd[7] == alone
    assert len({tuple(tokens) for tokens in crowd}) == 8


@pytest.mark.usefixtures("exact")
def test_the_reported_seed_repeats_the_answer(client):
    first = client.complete(STORY, max_tokens=12)
    seed = first.choices[0].start.seed
    assert seed < 2**53
    assert client.complete(STORY, max_tokens=12, seed=seed).token_ids == first.token_ids
    assert client.complete(STORY, max_tokens=1).choices[0].start.seed != seed


@pytest.mark.usefixtures("exact")
@pytest.mark.parametrize("seed", [0, 2**64 - 1])
def test_every_seed_is_a_seed(client, seed):
    first, second = (client.complete(STORY, seed=seed, max_tokens=8) for _ in range(2))
    assert first.choices[0].start.seed == seed
    assert first.token_ids == second.token_ids


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1}], ids=str
)
def test_the_narrowest_filters_are_greedy(client, reference, options):
    reference.assert_greedy(STORY, client.complete(STORY, max_tokens=8, **options).token_ids, 8)


@pytest.mark.usefixtures("exact")
def test_top_k_of_zero_or_above_the_vocabulary_is_off(client, reference):
    def ask(**options):
        return client.complete(
            STORY, temperature=2, seed=1, max_tokens=12, min_tokens=12, **options
        ).token_ids

    tokens = ask(top_k=0)
    assert ask(top_k=2**31 - 1) == tokens
    prompt = reference.ids(STORY)
    logits = reference.logits(prompt + tokens)[len(prompt) - 1 : -1]
    ranks = [int(np.sum(row > row[token])) for row, token in zip(logits, tokens, strict=True)]
    assert max(ranks) > 100


def test_repetition_penalty_and_bias_equal_plain_transformers(client, reference):
    prompt = "red green blue red green blue red green"
    ids = reference.ids(prompt)
    [blue], [cat] = reference.ids(" blue"), reference.ids(" cat")
    answer = client.complete(
        prompt, temperature=0, max_tokens=16, repetition_penalty=1.6, logit_bias={blue: -6, cat: 9}
    )
    bias = [[[blue], -6.0], [[cat], 9.0]]
    reference.assert_greedy(ids, answer.token_ids, 16, repetition_penalty=1.6, sequence_bias=bias)
    assert answer.token_ids != reference.greedy(ids, 16)


def test_frequency_and_presence_count_the_answer_alone(client, reference):
    prompt = "red green blue red green blue red green"
    ids = reference.ids(prompt)
    # The bias makes a token repeat, on any model, until the penalties outweigh it.
    [favourite] = reference.ids(" red")
    options = {"frequency_penalty": 1.5, "presence_penalty": 2, "logit_bias": {favourite: 12}}
    answer = client.complete(prompt, temperature=0, max_tokens=16, **options).token_ids
    reference.assert_greedy_with_penalties(ids, answer, **options)
    assert 1 < answer.count(favourite) < len(answer)


def test_a_shared_opening_changes_nothing(client, reference):
    opening = " ".join(f"Item {number} is in stock." for number in range(40))
    for prompt in (f"{opening} So", f"{opening} But then"):
        reference.assert_greedy(
            prompt, client.complete(prompt, temperature=0, max_tokens=4).token_ids, 4
        )
