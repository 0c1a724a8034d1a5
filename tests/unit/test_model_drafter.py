"""When a model drafts, what that costs, and that its own cache stays right."""

import random
import zlib

import pytest

from tests.support.batch_loops import VOCAB, finish, new_loop, sequence
from tests.support.scripted import PagedScriptedRunner, ScriptedRunner
from tokenwire_backends.runtime.costs import StepCosts
from tokenwire_backends.runtime.drafts.model import ModelDrafter
from tokenwire_backends.runtime.drafts.readers import TokenReader
from tokenwire_backends.runtime.sizing import Sizes

# These are like the costs of a 4-bit model on a CPU, and of one that is a tenth of its size.
TARGET = StepCosts({1: 1, 4: 1.15, 8: 1.7, 16: 3, 32: 5.6})
SMALL = StepCosts({1: 0.12, 4: 0.14, 16: 0.3, 32: 0.52})


def recent(ids):
    """Pick a token by the last twelve, so that no n-gram helps and a draft model's window does."""
    return zlib.crc32(bytes(ids[-12:])) % VOCAB


def agreeing(share):
    def guess(ids):
        return (recent(ids) + (random.Random(bytes(ids[-12:])).random() >= share)) % VOCAB

    return guess


def drafting_loop(guess, kind=ScriptedRunner, context=1024, **options):
    options = {"slots": 16, "cache_tokens": 20_000, "batch_tokens": 512} | options
    loop, runner = new_loop(recent, costs=TARGET, **options)
    sizes = Sizes(context_length=context, slots=3, cache_tokens=3 * context, batch_tokens=400)
    small = kind(sizes, VOCAB, guess)
    loop.use_model(ModelDrafter(TokenReader(small, VOCAB), SMALL, TARGET, VOCAB))
    return loop, runner, small


def requests(count, prompt_tokens, max_tokens, seed=0):
    pick = random.Random(seed)
    prompts = (pick.choices(range(VOCAB), k=prompt_tokens) for _ in range(count))
    return [sequence(prompt, max_tokens, cache_salt=str(prompt)) for prompt in prompts]


def time_of(model, costs):
    sizes = (sum(len(each.token_ids) for each in batch) for batch in model.batches)
    return costs.seconds * sum(map(costs.of, sizes))


def speedup(guess, streams, prompt_tokens, max_tokens, bursts):
    loop, runner, small = drafting_loop(guess)
    plain, alone = new_loop(
        recent, slots=16, cache_tokens=20_000, batch_tokens=512, options={"no_speculation": True}
    )
    for each in (loop, plain):
        for burst in range(bursts):
            finish(each, *requests(streams, prompt_tokens, max_tokens, burst))
    return time_of(alone, TARGET) / (time_of(runner, TARGET) + time_of(small, SMALL))


@pytest.mark.parametrize("kind", [ScriptedRunner, PagedScriptedRunner])
@pytest.mark.parametrize("seed", range(6))
def test_a_right_model_is_never_rejected_however_its_sequences_come_and_go(kind, seed):
    """Its context is short, so it restarts often, and the cache is small enough to preempt."""
    loop, _, small = drafting_loop(recent, kind, 64, slots=4, cache_tokens=400, paged=seed % 2)
    pick = random.Random(seed)
    jobs = [requests(1, pick.randint(1, 90), pick.randint(1, 200), seed + n)[0] for n in range(9)]
    for job in jobs:
        loop.add(job)
        for _ in range(pick.randint(0, 25)):
            loop.step()
    finish(loop)
    for job in jobs:
        answer = range(job.answer_start, job.answer_start + job.job.max_tokens)
        assert job.ids[job.answer_start :] == [recent(job.ids[:end]) for end in answer]
    accepted, rejected = loop.stats().drafts["model"]
    assert (accepted > 200, rejected, small.violations) == (True, 0, [])


def test_a_fair_model_speeds_one_stream_up():
    assert speedup(agreeing(0.75), 1, 20, 200, 3) > 1.5


@pytest.mark.parametrize("share", [0, 0.3, 0.75])
@pytest.mark.parametrize(
    ("streams", "prompt_tokens", "max_tokens", "bursts"),
    [(1, 5, 200, 5), (1, 500, 4, 10), (1, 400, 30, 10), (3, 20, 100, 6), (16, 20, 50, 2)],
)
def test_no_model_costs_more_than_3_percent(share, streams, prompt_tokens, max_tokens, bursts):
    assert speedup(agreeing(share), streams, prompt_tokens, max_tokens, bursts) > 0.97


def test_a_full_batch_never_runs_the_model():
    loop, _, small = drafting_loop(recent)
    finish(loop, *requests(16, 20, 30))
    assert small.batches == []


def test_a_model_that_did_badly_is_used_again_once_it_does_well():
    loop, runner, small = drafting_loop(agreeing(0))
    finish(loop, *requests(1, 20, 1000))
    small.next_token = recent
    finish(loop, *requests(1, 20, 1000, seed=1))
    steps = len(runner.batches)
    finish(loop, *requests(1, 20, 200, seed=2))
    assert len(runner.batches) - steps < 70


def test_an_ngram_that_is_sure_saves_the_models_passes():
    loop, runner, small = drafting_loop(agreeing(0.5))
    runner.next_token = lambda ids: ids[-40]
    finish(loop, sequence([*range(40), *range(20)], 200))
    assert loop.stats().drafts["ngram"].accepted > 150
    assert len(small.batches) < 10


@pytest.mark.parametrize("fault", [lambda _: None, lambda _: 1 / 0], ids=["nan", "error"])
def test_a_model_that_fails_fails_no_request(fault):
    loop, _, _ = drafting_loop(fault)
    finish(loop, job := requests(1, 20, 30)[0])
    assert job.ids[20:] == [recent(job.ids[:end]) for end in range(20, 50)]
