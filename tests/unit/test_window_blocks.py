"""The blocks of sliding-window layers, on runners that notice a freed or a foreign one."""

import random
from dataclasses import replace

import pytest

from tests.support.batch_loops import VOCAB, finish, mixing, mostly_copying, new_loop, sequence
from tokenwire_backends import LoadOptions
from tokenwire_backends.loading import host
from tokenwire_backends.runtime.kv_cache.block_pool import BlockPool, fit_to_memory
from tokenwire_backends.runtime.sizing import Sizes, WindowSizes, growing

GIB = 2**30


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB), k=length)


@pytest.mark.parametrize("seed", range(150))
def test_related_jobs_get_their_own_tokens_whatever_the_pools_hold(seed):
    chance = random.Random(seed)
    model, window = chance.choice([mixing, mostly_copying]), chance.choice([1, 3, 8, 9, 21])
    loop, runner = new_loop(
        model,
        paged=True,
        window=window,
        window_tokens=chance.choice([1, 90, 200]),
        cache_tokens=chance.choice([160, 250, 900]),
        batch_tokens=chance.choice([5, 16, 64]),
        can_truncate=chance.random() < 0.7,
        spare_slots=chance.randrange(3),
    )
    jobs, texts = [], [text(seed, 110)]
    for _ in range(12):
        start = chance.choice(texts)[: chance.choice([110, chance.randrange(110)])]
        prompt = start + text(chance.random(), chance.randint(1, 12))
        jobs.append(sequence(prompt, chance.randint(1, 38), ending_ids=frozenset({0})))
        texts.append(jobs[-1].ids)
        loop.add(jobs[-1])
        for _ in range(chance.choice([0, 0, 1, 5, 40])):
            loop.step()
        if chance.random() < 0.1:
            loop.remove(jobs.pop(chance.randrange(len(jobs))))
    finish(loop)
    assert loop.cache.use == 0
    for job in jobs:
        assert job.finished
        assert all(job.ids[n] == model(job.ids[:n]) for n in range(job.answer_start, len(job.ids)))
    assert not runner.violations


def test_a_long_sequence_holds_two_windows_at_most_and_its_next_step():
    options = {"no_prefix_cache": True}
    loop, runner = new_loop(paged=True, window=20, batch_tokens=32, options=options)
    full, windowed = loop.cache.pools
    loop.add(job := sequence(text(0, 600), 200))
    while job.generated < 190:
        loop.step()
    assert full.used * runner.block_size >= 789
    assert windowed.used * runner.block_size <= 2 * 20 + 2 * runner.block_size
    assert windowed.resident * runner.block_size <= 2 * 20 + 32 + runner.block_size
    finish(loop)
    assert full.used == windowed.used == 0


def test_long_sequences_run_together_in_a_pool_that_would_not_hold_one_whole():
    loop, runner = new_loop(paged=True, window=8, window_tokens=200, batch_tokens=16)
    finish(loop, *(sequence(text(own, 210), 60) for own in range(3)))
    assert (max(map(len, runner.batches)), loop.stats().recomputed_tokens) == (3, 0)


@pytest.mark.parametrize("tail", [1, 40, 200])
def test_requests_that_arrive_together_share_to_the_token(tail):
    loop, _ = new_loop(paged=True, window=8, cache_tokens=2000)
    jobs = [sequence([*text(0, 101), own, *text(own, tail)], 3) for own in range(4)]
    assert finish(loop, *jobs) == [0, 101, 101, 101]


def test_a_system_prompt_inside_the_first_turn_hits_to_the_token_at_no_extra_step():
    loop, runner = new_loop(paged=True, window=64, cache_tokens=4000)
    for own, cached in enumerate([0, 501, 501]):
        assert finish(loop, sequence([*text(0, 501), own, *text(own, 50)], 200)) == [cached]
    prefills = [each for [each] in runner.batches if len(each.token_ids) - each.draft_tokens > 1]
    assert [len(each.token_ids) for each in prefills] == [256, 256, 40, 51, 51]


def test_a_preempted_sequence_goes_on_from_its_window():
    loop, _ = new_loop(paged=True, window=8, slots=2, cache_tokens=900)
    flood = [sequence(text(own, 150), 50, tenant="a") for own in range(2)]
    for job in flood:
        loop.add(job)
    for _ in range(10):
        loop.step()
    loop._scheduler._preempt(flood[1])
    finish(loop)
    assert (flood[1].generated, loop.stats().recomputed_tokens) == (50, 0)


@pytest.mark.parametrize("window_share", [0.02, 1])
def test_two_pools_share_the_memory_that_one_would_grow_into(monkeypatch, window_share):
    monkeypatch.setattr(host, "mapped_file_bytes", lambda: 0)
    sliding = WindowSizes(window=512, bytes_per_token=5 * 2**17, cache_tokens=1024)
    least = Sizes(context_length=8192, slots=16, cache_tokens=8192, batch_tokens=512)
    least = replace(least, bytes_per_token=2**17, sliding=sliding)
    sizes = growing(least, LoadOptions(model="m"), 16 * GIB)
    pools = full, windowed = [BlockPool(each, 16, pytest.fail) for each in (sizes, sizes.sliding)]

    def held():
        return sum(pool.resident * pool.block_bytes for pool in pools)

    monkeypatch.setattr(host, "free_memory", lambda: 16 * GIB - held())
    for _ in range(50):
        fit_to_memory(pools)
        room = (full.capacity - full.used, (windowed.capacity - windowed.used) / window_share)
        full.allocate(count := int(min(room)))
        windowed.allocate(int(count * window_share))
    assert 7 * GIB < held() <= 8 * GIB
