"""The batch loop against a runner that enforces the limits of a real one."""

from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.batch_loops import OPENING, finish, mixing, mostly_copying, new_loop, sequence
from tokenwire_backends import JobFailed


@settings(max_examples=500)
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
            "can_truncate": st.booleans(),
            "shares_blocks": st.booleans(),
            "paged": st.booleans(),
            "window": st.sampled_from([0, 0, 3, 8]),
            "window_tokens": st.integers(1, 120),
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
        # KV blocks are allocated for a whole prompt before its prefill.
        reserved = sum(len(job.block_table) - job.computed for job in plans)
        assert engine["paged"] or loop.cache.pools[0].used - reserved == runner.held_tokens
        step += 1
        assert step < 5000

    assert not runner.violations
    assert loop.stats().cache_use == 0
    assert not (
        no_prefix_cache and (runner.held_tokens or any(pool.used for pool in loop.cache.pools))
    )
    for job, plan in plans.items():
        ids, tokens = list(job.job.prompt_ids), received[job]
        if tokens and plan["scored"] is not None:
            assert scored[job] == ids[1:]
        for _ in range(plan["length"] if plan["lifetime"] is None else len(tokens)):
            ids.append(model(ids))
        assert tokens == ids[len(job.job.prompt_ids) :]


@pytest.mark.parametrize("can_truncate", [True, False])
@pytest.mark.parametrize("batch_tokens", [16, 256])
def test_requests_that_arrive_together_compute_their_prefix_once(can_truncate, batch_tokens):
    loop, runner = new_loop(can_truncate=can_truncate, batch_tokens=batch_tokens)
    cached = finish(loop, *(sequence([*OPENING, own, own]) for own in range(4)))
    assert cached == [0, 40, 40, 40]
    assert runner.computed_tokens == 40 + 4 * 2


@pytest.mark.parametrize("can_truncate", [True, False])
def test_a_conversation_computes_each_token_once_and_keeps_one_slot(can_truncate):
    loop, runner = new_loop(can_truncate=can_truncate)
    history = []
    for turn in range(8):
        job = sequence([*history, turn, 1, 2, 3], max_tokens=5)
        assert finish(loop, job) == [max(len(history) - 1, 0)]
        history = job.ids
    assert runner.computed_tokens - loop.stats().rejected_drafts == len(history) - 1
    assert len(runner.slots) == 1 or not can_truncate


@pytest.mark.parametrize("paged", [False, True])
def test_a_tenant_that_fills_the_cache_makes_way_for_another(paged):
    loop, runner = new_loop(slots=8, cache_tokens=240, paged=paged)
    flood = [sequence([n] * 40, 60, tenant="a", cache_salt="a") for n in range(7)]
    for each in flood:
        loop.add(each)
    for _ in range(10):
        loop.step()
    other = sequence([9] * 50, 20, tenant="b", cache_salt="b")
    loop.add(other)
    for _ in range(20):
        loop.step()
    assert other.finished
    finish(loop)
    for each in [*flood, other]:
        expected = list(each.job.prompt_ids)
        while len(expected) < len(each.job.prompt_ids) + each.job.max_tokens:
            expected.append(runner.next_token(expected))
        assert each.ids == expected


def test_a_newcomer_gets_room_although_the_largest_tenant_has_none_to_spare():
    loop, _ = new_loop(slots=8, cache_tokens=260)
    running = [sequence([n] * 30, 60, tenant="a") for n in range(2)]
    for each in [*running, sequence([5] * 80, 19, tenant="c")]:
        loop.add(each)
    loop.step()
    loop.add(other := sequence([9] * 40, 1, tenant="b"))
    loop.step()
    assert other.finished


def test_another_tenants_prefill_takes_only_a_part_of_a_first_tokens_step():
    loop, runner = new_loop(batch_tokens=64)
    finish(loop, sequence([1] * 99, tenant="a"), sequence([2] * 3, tenant="b"))
    assert [sum(len(each.token_ids) for each in batch) for batch in runner.batches] == [16, 64, 22]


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


def test_a_paged_cache_keeps_as_many_prefixes_as_its_memory_holds():
    loop, _ = new_loop(paged=True, cache_tokens=1600)
    prompts = [[n // 40, n % 40, *OPENING[:6]] for n in range(201)]
    assert not any(finish(loop, sequence(prompt))[0] for prompt in prompts[:200])
    assert loop.cache.pools[0].used == 400
    finish(loop, sequence(prompts[200]))
    # Each return needs one block for a moment, which the second oldest prefix gives up.
    assert [finish(loop, sequence(prompt))[0] for prompt in prompts[:1:-1]] == [7] * 199
    assert finish(loop, sequence(prompts[0])) == [0]


def test_prefixes_hold_what_they_have_in_common_once():
    loop, _ = new_loop(paged=True, cache_tokens=400)
    prompts = [[*OPENING * 5, own] for own in range(50)]
    for prompt in prompts:
        finish(loop, sequence(prompt))
    assert (loop.cache.pools[0].used, loop.cache.evictions) == (50 + 50, 0)
    assert finish(loop, sequence([*prompts[-1], 0])) == [201]


def test_a_request_that_cannot_start_evicts_no_prefix():
    loop, _ = new_loop(cache_tokens=100)
    finish(loop, sequence(OPENING[:20]))
    running, waiting = sequence([1] * 60, 4), sequence([2] * 60)
    loop.add(running)
    loop.add(waiting)
    loop.step()
    loop.step()
    assert (running.computed > 0, waiting.computed) == (True, 0)
    loop.remove(waiting)
    assert finish(loop, sequence(OPENING[:20])) == [19]


def test_a_shared_prefix_takes_its_room_once():
    loop, runner = new_loop(cache_tokens=200)
    finish(loop, *(sequence([*OPENING * 2, own], max_tokens=4) for own in range(4)))
    assert max(map(len, runner.batches)) == 4


def test_a_full_cache_evicts_and_counts_what_is_recomputed():
    loop, runner = new_loop(cache_tokens=100)
    finish(loop, sequence([1], 99), sequence([2], 99))
    stats = loop.stats()
    assert stats.recomputed_tokens == runner.computed_tokens - stats.rejected_drafts - 2 * 99 > 0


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


def test_batch_keys_take_turns():
    loop, _ = new_loop(batch_tokens=16)
    sequences = [sequence([1], 90, adapter=adapter) for adapter in "abc"]
    for job in sequences:
        loop.add(job)
    for _ in range(24):
        loop.step()
    assert [job.generated for job in sequences] == [8, 8, 8]


def test_a_request_that_cannot_start_drops_and_copies_nothing(monkeypatch):
    loop, runner = new_loop(cache_tokens=1000, batch_tokens=1000, spare_slots=8)
    idle = [[first] * 40 for first in range(1, 6)]
    for prompt in idle:
        finish(loop, sequence(prompt))
    running, blocked = sequence([7] * 600, 20), sequence([1] * 40 + [8] * 560)
    loop.add(running)
    loop.step()
    loop.add(blocked)
    with monkeypatch.context() as patch:
        patch.setattr(runner, "copy", None)
        patch.setattr(runner, "free", None)
        while running.generated < 10:
            assert [each for each, _ in loop.step()] == [running]
    loop.remove(blocked)
    assert finish(loop, *(sequence([*prompt, 9]) for prompt in idle)) == [40] * 5


@pytest.mark.parametrize("operation", ["copy", "copy_block", "truncate"])
def test_a_failure_of_the_kv_store_fails_one_sequence(monkeypatch, operation):
    def fail(*_):
        monkeypatch.undo()
        raise RuntimeError

    loop, runner = new_loop(mostly_copying, paged=operation == "copy_block")
    finish(loop, sequence(OPENING[:11]))
    monkeypatch.setattr(runner, operation, fail)
    jobs = [sequence([*OPENING[:10], last], 60) for last in range(3)]
    for job in jobs:
        loop.add(job)
    failed = []
    while not loop.idle:
        failed += [each for each, result in loop.step() if isinstance(result, JobFailed)]
    [loser] = failed
    for job in set(jobs) - {loser}:
        assert job.generated == 60
        assert all(job.ids[n] == mostly_copying(job.ids[:n]) for n in range(11, 71))
    assert (loop.cache.use, runner.violations) == (0, [])
