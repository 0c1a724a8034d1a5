"""The batch loop against a runner that enforces the limits of a real one."""

import zlib

from hypothesis import given
from hypothesis import strategies as st

from tests.support.scripted import ScriptedRunner
from tokenwire_backends import Job, Sampling
from tokenwire_backends.batching.loop import BatchLoop
from tokenwire_backends.batching.sequence import Sequence
from tokenwire_backends.batching.sizing import Sizes

VOCAB = 50


def next_token(ids):
    """Depends on every token so far, so any mix-up of the cache shows."""
    return zlib.crc32(bytes(ids)) % VOCAB


def new_loop(**sizes):
    runner = ScriptedRunner(Sizes(context_length=100, **sizes), VOCAB, next_token)
    return BatchLoop(runner), runner


def sequence(prompt, max_tokens, adapter=""):
    return Sequence(
        Job(
            prompt_ids=tuple(prompt),
            sampling=Sampling(temperature=0),
            max_tokens=max_tokens,
            adapter=adapter,
        )
    )


@given(
    jobs=st.lists(
        st.tuples(
            st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=40),
            st.integers(1, 60),
            st.integers(0, 30),
            st.none() | st.integers(0, 30),
        ),
        min_size=1,
        max_size=8,
    ),
    slots=st.integers(1, 4),
    cache_tokens=st.integers(100, 200),
    batch_tokens=st.integers(4, 32),
)
def test_every_job_gets_its_own_tokens_under_any_pressure(jobs, slots, cache_tokens, batch_tokens):
    loop, runner = new_loop(slots=slots, cache_tokens=cache_tokens, batch_tokens=batch_tokens)
    plans = {
        sequence(prompt, length, "ab"[prompt[0] % 2]): times for prompt, length, *times in jobs
    }
    received = {job: [] for job in plans}
    step = 0
    while step <= 60 or not loop.idle:
        for job, (arrival, lifetime) in plans.items():
            if step == arrival:
                loop.add(job)
            if lifetime is not None and step == arrival + lifetime:
                loop.remove(job)
        for job, gain in [] if loop.idle else loop.step():
            received[job] += gain.token_ids
        step += 1
        assert step < 5000

    assert not runner.violations
    assert runner.held_tokens == 0
    for job, tokens in received.items():
        ids = list(job.job.prompt_ids)
        for _ in range(job.job.max_tokens if plans[job][1] is None else len(tokens)):
            ids.append(next_token(ids))
        assert tokens == ids[len(job.job.prompt_ids) :]


def test_a_running_stream_gains_a_token_in_every_step_of_a_long_prefill():
    loop, runner = new_loop(slots=2, cache_tokens=200, batch_tokens=16)
    running, long = sequence([1], 50), sequence([2] * 90, 1)
    loop.add(running)
    loop.step()
    loop.add(long)
    while not long.finished:
        assert running in dict(loop.step())
    assert len(runner.batches) == 1 + 90 // 15


def test_batch_keys_take_turns():
    loop, _ = new_loop(slots=3, cache_tokens=300, batch_tokens=16)
    sequences = [sequence([1], 90, adapter) for adapter in "abc"]
    for job in sequences:
        loop.add(job)
    for _ in range(24):
        loop.step()
    assert [job.generated for job in sequences] == [8, 8, 8]
