"""The sampler against transformers' logits processors."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.generation import logits_process as hf

from tokenwire_backends import Job, Sampling
from tokenwire_backends.runtime.sampler import Sampler, candidates, draw

VOCAB = 3001  # This is not a multiple of any block size.
tokens = st.integers(0, VOCAB - 1)
samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0.1, 0.7, 1.0, 2.5]),
    top_k=st.sampled_from([0, 1, 5, 40, 400, VOCAB - 1, VOCAB + 1]),
    top_p=st.sampled_from([0.05, 0.5, 0.9, 0.999, 1.0]),
    min_p=st.sampled_from([0.0, 0.01, 0.3]),
    repetition_penalty=st.sampled_from([0.7, 1.0, 1.4]),
    logit_bias=st.dictionaries(tokens, st.floats(-20, 20), max_size=4),
)


def random_logits(seed, spread=3.0):
    return (np.random.default_rng(seed).standard_normal(VOCAB) * spread).astype(np.float32)


def transformers_distribution(logits, history, sampling, banned=()):
    bias = [[[token], float(value)] for token, value in sampling.logit_bias.items() if token]
    processors = [
        bias and hf.SequenceBiasLogitsProcessor(bias),
        banned and hf.SuppressTokensLogitsProcessor(list(banned)),
        hf.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        hf.TemperatureLogitsWarper(sampling.temperature),
        sampling.top_k and hf.TopKLogitsWarper(sampling.top_k),
        sampling.top_p < 1 and hf.TopPLogitsWarper(sampling.top_p),
        hf.MinPLogitsWarper(sampling.min_p),
    ]
    scores = torch.tensor(logits, dtype=torch.float64)[None]
    scores[0, 0] += sampling.logit_bias.get(0, 0)  # transformers' processor refuses token 0.
    for processor in filter(None, processors):
        scores = processor(torch.tensor([history]), scores)
    return scores.softmax(-1)[0].numpy()


@given(
    sampling=samplings,
    seed=st.integers(0, 1000),
    spread=st.sampled_from([0.5, 3.0, 10.0]),
    prompt=st.lists(tokens, min_size=1, max_size=200),
    answer=st.lists(tokens, max_size=20),
    banned=st.frozensets(tokens, max_size=5),
)
def test_the_distribution_equals_transformers(sampling, seed, spread, prompt, answer, banned):
    logits = random_logits(seed, spread)
    answer = [*answer, int(logits.argmax())]
    # Where top-p falls within float32's rounding of a token's edge, either side is right.
    nearby = (replace(sampling, top_p=sampling.top_p + nudge) for nudge in (0, -3e-7, 3e-7))
    choices = [transformers_distribution(logits, prompt + answer, each, banned) for each in nearby]

    job = Job(prompt_ids=tuple(prompt), sampling=sampling, max_tokens=99, banned_ids=banned)
    sampler = Sampler(job, VOCAB)
    for token in answer:
        sampler.count(token)
    sampler.adjust(logits)
    ids, weights = candidates(logits, sampling)
    actual = np.zeros(VOCAB)
    actual[ids] = weights / weights.sum()
    expected = min(choices, key=lambda each: np.abs(each - actual).max())
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("vary", ["seed", "position"])
def test_draws_follow_the_weights(vary):
    ids = np.array([0, 1, 255, 256, 257, 1000, 1256, 3000])
    weights = np.array([1, 0.5, 0.25, 0, 0.8, 0.05, 0.3, 0.6], np.float32)
    keys = [(n, 0, 3) if vary == "seed" else (3, 0, n) for n in range(8000)]
    drawn = np.array([draw(ids, weights, *key) for key in keys])
    counts = (drawn[:, None] == ids).sum(axis=0)
    expected = weights / weights.sum() * len(keys)
    possible = weights > 0
    assert not counts[~possible].any()
    # The bound is the 99.9th percentile of chi-squared with 6 degrees of freedom.
    assert ((counts - expected)[possible] ** 2 / expected[possible]).sum() < 22.46


def test_a_draw_is_the_same_whether_dropped_tokens_are_absent_or_weigh_nothing():
    ids, weights = candidates(random_logits(0, spread=1.0), Sampling())
    weights[::3] = 0
    kept = weights.nonzero()
    for seed in range(200):
        assert draw(ids, weights, seed, 0, 0) == draw(ids[kept], weights[kept], seed, 0, 0)


def test_a_draw_among_many_ids_passes_over_blocks_that_have_none():
    ids, weights = candidates(random_logits(0, spread=1.0), Sampling())
    weights[:300] = weights[700:1600] = weights[2560:] = 0
    kept = weights.nonzero()
    for seed in range(200):
        assert draw(ids, weights, seed, 0, 0) == draw(ids[kept], weights[kept], seed, 0, 0)


@pytest.mark.parametrize("spread", [0.5, 2.0, 4.0])
@pytest.mark.parametrize("top_p", [0.1, 0.6, 0.95])
def test_the_nucleus_of_a_large_vocabulary_is_that_of_transformers(spread, top_p):
    logits = (np.random.default_rng(0).standard_normal(250_000) * spread).astype(np.float32)
    scores = hf.TopPLogitsWarper(top_p)(None, torch.tensor(logits, dtype=torch.float64)[None])
    ids, _ = candidates(logits, Sampling(top_p=top_p))
    # Rounding to float32 may move the boundary by a token.
    assert np.setxor1d(ids, scores[0].isfinite().nonzero()[:, 0].numpy()).size <= 1


@pytest.mark.parametrize("allowed", [1, 39, 40, 41, 70])
def test_top_k_among_the_few_tokens_that_a_mask_leaves(allowed):
    logits, sampling = random_logits(0), Sampling(top_k=40)
    # These ids share a few of the groups whose maxima bound the k-th best.
    kept = (np.arange(allowed) * 1024 + np.arange(allowed) // 2) % 2048
    logits[np.setdiff1d(np.arange(VOCAB), kept)] = -np.inf
    expected = transformers_distribution(logits, [0], sampling)
    ids, weights = candidates(logits, sampling)
    actual = np.bincount(ids, weights / weights.sum(), VOCAB)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_rounding_in_the_logits_rarely_changes_a_draw():
    logits = random_logits(0, spread=1.0)
    nudged = logits + random_logits(1, spread=1e-4)
    draws = [
        [draw(*candidates(values.copy(), Sampling()), seed, 0, 0) for seed in range(1000)]
        for values in (logits, nudged)
    ]
    assert np.not_equal(*draws).sum() <= 1


def test_ending_tokens_wait_for_min_tokens():
    job = Job(
        prompt_ids=(0,),
        sampling=Sampling(temperature=0),
        max_tokens=9,
        min_tokens=2,
        ending_ids=frozenset({2}),
    )
    sampler, chosen = Sampler(job, 3), []
    for _ in range(3):
        chosen.append(sampler.choose(np.array([0, 1, 2], np.float32)))
        sampler.count(chosen[-1])
    assert chosen == [1, 1, 2]


@given(
    sampling=st.one_of(samplings, st.just(Sampling(temperature=0))),
    seed=st.integers(0, 1000),
    draft=st.lists(st.integers(0, 5), max_size=4),
)
def test_a_guess_is_the_token_that_its_position_would_get(sampling, seed, draft):
    sampling = replace(sampling, seed=seed, frequency_penalty=0.7, presence_penalty=0.4)
    job, logits = Job(prompt_ids=(1, 9), sampling=sampling, max_tokens=9), random_logits(seed)
    logits[:6] += 9
    guesser, plain = Sampler(job, VOCAB), Sampler(job, VOCAB)
    guesser.count(2)
    plain.count(2)
    token, lead = guesser.guess(logits.copy(), draft)
    assert lead >= 0
    assert guesser.choose(logits.copy()) == plain.choose(logits.copy())
    for each in draft:
        plain.count(each)
    assert token == plain.choose(logits.copy())


@pytest.mark.parametrize("temperature", [0, 0.6, 1.5])
def test_logits_that_differ_by_less_than_a_guess_leads_give_the_same_token(temperature):
    for seed in range(100):
        sampling, logits = Sampling(temperature=temperature, seed=seed), random_logits(seed)
        sampler = Sampler(Job(prompt_ids=(1,), sampling=sampling, max_tokens=9), VOCAB)
        token, lead = sampler.guess(logits.copy(), ())
        against = np.where(np.arange(VOCAB) == token, -1, 1).astype(np.float32)
        assert sampler.choose(logits + against * np.float32(0.49 * lead)) == token
