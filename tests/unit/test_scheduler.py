"""The batch loop against a runner that enforces the limits of a real one."""

import zlib
from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted import ScriptedRunner
from tokenwire_backends import Job, LoadOptions, Sampling
from tokenwire_backends.runtime.loop import BatchLoop
from tokenwire_backends.runtime.sequence import Sequence
from tokenwire_backends.runtime.sizing import Sizes

VOCAB = 50
OPENING = list(range(10, 50))


def mixing(ids):
    """Depends on every token so far, so any mix-up of the cache shows."""
    return zlib.crc32(bytes(ids)) % VOCAB


def mostly_copying(ids):
    """Guesses are often right, and sometimes wrong."""
    return ids[-7] if len(ids) > 7 and mixing(ids) > 3 else mixing(ids)


def new_loop(model=mixing, *, slots=4, cache_tokens=900, batch_tokens=256, options=None, **kind):
    sizes = Sizes(
        context_length=100, slots=slots, cache_tokens=cache_tokens, batch_tokens=batch_tokens
    )
    runner = ScriptedRunner(sizes, VOCAB, model, **kind)
    return BatchLoop(runner, LoadOptions(model="", **options or {})), runner


def sequence(prompt, max_tokens=1, **fields):
    sampling = Sampling(temperature=0)
    return Sequence(
        Job(prompt_ids=tuple(prompt), sampling=sampling, max_tokens=max_tokens, **fields)
    )


def finish(loop, *sequences):
    for job in sequences:
        loop.add(job)
    while not loop.idle:
        loop.step()
    assert not loop.runner.violations
    return [job.cached_tokens for job in sequences]


@settings(max_examples=300)
@given(
    jobs=st.lists(
        st.fixed_dictionaries(
            {
                "shared": st.integers(0, 30),
                "own": st.lists(st.integers(0, 2), min_size=1, max_size=10),
                "length": st.integers(1, 60),
                "adapter": st.sampled_from("aab"),
                "scored": st.sampled_from([None, None, 0]),
                "arrival": st.integers(0, 12),
                "lifetime": st.none() | st.integers(0, 30),
            }
        ),
        min_size=1,
        max_size=8,
    ),
    model=st.sampled_from([mixing, mostly_copying]),
    engine=st.fixed_dictionaries(
        {
            "slots": st.integers(1, 4),
            "spare_slots": st.integers(0, 2),
            "cache_tokens": st.integers(100, 200),
            "batch_tokens": st.sampled_from([4, 9, 32, 512]),
            "can_rewind": st.booleans(),
            "window": st.sampled_from([0, 8]),
        }
    ),
    no_prefix_cache=st.sampled_from([False, False, True]),
)
def test_every_job_gets_its_own_tokens_under_any_pressure(jobs, model, engine, no_prefix_cache):
    loop, runner = new_loop(model, options={"no_prefix_cache": no_prefix_cache}, **engine)
    plans = {}
    for plan in jobs:
        fields = {"adapter": plan["adapter"], "prompt_logprobs": plan["scored"]}
        plans[sequence(OPENING[: plan["shared"]] + plan["own"], plan["length"], **fields)] = plan
    received, scored, step = defaultdict(list), defaultdict(list), 0
    while step <= 60 or not loop.idle:
        for job, plan in plans.items():
            if step == plan["arrival"]:
                loop.add(job)
            if plan["lifetime"] is not None and step == plan["arrival"] + plan["lifetime"]:
                loop.remove(job)
        for job, gain in [] if loop.idle else loop.step():
            received[job] += gain.token_ids
            scored[job] += [score.token_id for score in gain.prompt_scores]
        assert loop._scheduler.cache._cells == runner.held_tokens
        step += 1
        assert step < 5000

    assert not runner.violations
    assert loop.stats().cache_use == 0
    assert not (no_prefix_cache and runner.held_tokens)
    for job, plan in plans.items():
        ids, tokens = list(job.job.prompt_ids), received[job]
        if tokens and plan["scored"] is not None:
            assert scored[job] == ids[1:]
        for _ in range(plan["length"] if plan["lifetime"] is None else len(tokens)):
            ids.append(model(ids))
        assert tokens == ids[len(job.job.prompt_ids) :]


@pytest.mark.parametrize("can_rewind", [True, False])
@pytest.mark.parametrize("batch_tokens", [16, 256])
def test_requests_that_arrive_together_compute_their_prefix_once(can_rewind, batch_tokens):
    loop, runner = new_loop(can_rewind=can_rewind, batch_tokens=batch_tokens)
    cached = finish(loop, *(sequence([*OPENING, own, own]) for own in range(4)))
    assert cached == [0, 40, 40, 40]
    assert runner.computed_tokens == 40 + 4 * 2


@pytest.mark.parametrize("can_rewind", [True, False])
def test_a_conversation_computes_each_token_once_and_keeps_one_slot(can_rewind):
    loop, runner = new_loop(can_rewind=can_rewind)
    history = []
    for turn in range(8):
        job = sequence([*history, turn, 1, 2, 3], max_tokens=5)
        assert finish(loop, job) == [max(len(history) - 1, 0)]
        history = job.ids
    assert runner.computed_tokens == len(history) - 1
    assert len(runner.slots) == 1 or not can_rewind


def test_adapters_and_salts_share_nothing():
    loop, _ = new_loop()
    kinds = [{}, {"adapter": "a"}, {"cache_salt": "a"}, {"cache_salt": "b"}]
    assert finish(loop, *(sequence(OPENING, **kind) for kind in kinds)) == [0] * 4
    assert finish(loop, *(sequence(OPENING, **kind) for kind in kinds)) == [39] * 4


def test_the_least_recently_used_prefix_goes_first():
    loop, _ = new_loop(cache_tokens=100)
    a, b, c = ([first, *OPENING] for first in range(3))
    cached = [finish(loop, sequence(prompt))[0] for prompt in (a, b, a, c, a, b)]
    assert cached == [0, 0, 40, 0, 40, 0]


def test_a_shared_prefix_takes_its_room_once():
    loop, runner = new_loop(cache_tokens=200)
    finish(loop, *(sequence([*OPENING * 2, own], max_tokens=4) for own in range(4)))
    assert max(map(len, runner.batches)) == 4


def test_a_full_cache_evicts_and_counts_what_is_recomputed():
    loop, runner = new_loop(cache_tokens=100)
    finish(loop, sequence([1], 99), sequence([2], 99))
    assert loop.stats().recomputed_tokens == runner.computed_tokens - 2 * 99 > 0


def test_a_long_prefill_holds_up_neither_answers_nor_short_prompts():
    loop, runner = new_loop(batch_tokens=32)
    running, long, short = sequence([1], 50), sequence([2] * 90), sequence([3] * 6)
    loop.add(running)
    loop.step()
    loop.step()
    loop.add(long)
    loop.add(short)
    assert dict(loop.step())[short].token_ids
    while not long.finished:
        assert dict(loop.step())[running].token_ids
    assert max(sum(len(s.token_ids) for s in batch) for batch in runner.batches) == 1 + 32 // 4


def test_guesses_save_steps_where_the_answer_copies():
    loop, runner = new_loop(lambda ids: ids[-40], batch_tokens=512)
    job = sequence(OPENING, 60)
    finish(loop, job)
    assert job.ids == (OPENING * 3)[:100]
    assert len(runner.batches) < 15
    assert loop.stats().accepted_drafts == 60 - len(runner.batches)


def test_guessing_backs_off_when_it_misses_and_when_the_batch_is_full():
    def strays(ids):
        """Seven tokens in a row repeat, and then it never goes the way that it went before."""
        return len(ids) % 8 or 8 + len(ids) // 8

    loop, runner = new_loop(strays, batch_tokens=512)
    finish(loop, sequence([0], 300))
    assert 0 < sum(batch[0].logit_rows > 1 for batch in runner.batches) <= 2

    loop, runner = new_loop(lambda _: 1, batch_tokens=512)
    finish(loop, *(sequence([own], 40) for own in range(4)))
    assert loop.stats().accepted_drafts == 0


def test_batch_keys_take_turns():
    loop, _ = new_loop(batch_tokens=16)
    sequences = [sequence([1], 90, adapter=adapter) for adapter in "abc"]
    for job in sequences:
        loop.add(job)
    for _ in range(24):
        loop.step()
    assert [job.generated for job in sequences] == [8, 8, 8]
