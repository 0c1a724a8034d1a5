"""An engine on a CPU makes room for slow work, and takes its threads back afterwards."""

import sys

import pytest

from tests.support.batch_loops import finish, new_loop, sequence
from tokenwire_backends.runtime import cores
from tokenwire_backends.runtime.cores import EngineThreads, SlowWork


@pytest.fixture
def slow_work(monkeypatch):
    """Start some pieces of slow work on a machine of 8 cores."""
    monkeypatch.setattr(cores, "_cores", lambda: 8)
    started = []

    def start(count):
        started.extend(SlowWork() for _ in range(count))
        for work in started:
            work.start()
        return started

    yield start
    for work in started:
        work.stop()


@pytest.mark.parametrize(
    ("threads", "pieces", "sizes"),
    [(8, 1, [7, 8]), (8, 3, [5, 8]), (8, 9, [4, 8]), (6, 2, []), (6, 3, [5, 6]), (1, 9, [])],
)
def test_each_piece_takes_a_spare_core_or_a_thread(slow_work, threads, pieces, sizes):
    resized = []
    engine = EngineThreads(threads, resized.append)
    running = slow_work(pieces)
    engine.make_room()
    engine.make_room()
    for work in running:
        work.stop()
    assert engine.make_room() == 1
    assert resized == sizes


def test_a_draft_model_gives_up_its_threads_too(slow_work):
    resized = []
    engine = EngineThreads(8, lambda _: None)
    engine.include(EngineThreads(8, resized.append))
    slow_work(3)
    engine.make_room()
    assert resized == [5]


def test_half_the_threads_take_half_the_prefill(slow_work):
    loop, runner = new_loop(batch_tokens=32, threads=EngineThreads(8, lambda _: None))
    running = slow_work(4)
    loop.add(sequence([1] * 80))
    loop.step()
    for work in running:
        work.stop()
    finish(loop)
    assert [len(segment.token_ids) for [segment] in runner.batches] == [16, 32, 32]


def test_the_gil_changes_hands_more_often_for_as_long_as_slow_work_runs():
    usual = sys.getswitchinterval()
    with cores.slow_work():
        with cores.slow_work():
            pass
        assert sys.getswitchinterval() < usual / 10
    assert sys.getswitchinterval() == usual
