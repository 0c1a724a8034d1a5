"""When readers are woken, on a clock that the test advances."""

import asyncio
from unittest import mock

import pytest

from tests.support.batch_loops import sequence
from tokenwire_backends import JobFailed, Step, TokenLogprob
from tokenwire_backends.runtime import delivery


class Streams:
    """Readers that have had their first token, on an event loop that is a clock and a timer."""

    def __init__(self, count, monkeypatch):
        self.now = self.cpu_seconds = 0.0
        self.call_at = mock.Mock()
        monkeypatch.setattr(delivery, "time", mock.Mock(thread_time=lambda: self.cpu_seconds))
        clock = mock.Mock(get_running_loop=lambda: self, Event=asyncio.Event)
        monkeypatch.setattr(delivery, "asyncio", clock)
        self.delivery = delivery.Delivery()
        self.sequences = [sequence([1], max_tokens=99) for _ in range(count)]
        self.delivery.queues = {each: delivery.OutputQueue() for each in self.sequences}
        assert self.step(0) == [[0]] * count

    def time(self):
        return self.now

    def step(self, token):
        self.delivery.deliver([(each, Step([token])) for each in self.sequences])
        return self.read()

    def read(self):
        async def take():
            return [(await each.take()).token_ids for each in ready]

        ready = [each for each in self.delivery.queues.values() if each.ready.is_set()]
        return asyncio.run(take())


@pytest.mark.parametrize(("count", "cpu_seconds"), [(16, 0.002), (1, 5.0)])
def test_each_step_goes_out_at_once_while_there_is_time(monkeypatch, count, cpu_seconds):
    streams = Streams(count, monkeypatch)
    for token in range(1, 5):
        streams.now += 0.01
        streams.cpu_seconds += cpu_seconds
        assert streams.step(token) == [[token]] * count


@pytest.fixture
def busy(monkeypatch):
    """Give streams whose 200 readers have taken 20 ms, so that they wait for 80 ms."""
    streams = Streams(200, monkeypatch)
    streams.cpu_seconds = 0.02
    assert streams.step(1) == [[1]] * 200
    assert streams.step(2) == streams.step(3) == []
    return streams


def test_held_tokens_go_out_together_even_if_no_step_follows(busy):
    [((due, wake), _)] = busy.call_at.call_args_list
    assert due == pytest.approx(0.08)
    wake()
    assert busy.read() == [[2, 3]] * 200


def test_a_first_token_and_a_last_are_never_held(busy):
    newcomer, ending = sequence([1], max_tokens=9), busy.sequences[0]
    busy.delivery.queues[newcomer], ending.finished = delivery.OutputQueue(), True
    busy.delivery.deliver([(ending, Step([4])), (newcomer, Step([7]))])
    assert busy.read() == [[2, 3, 4], [7]]
    busy.now = 0.08
    busy.delivery.deliver([])
    assert busy.read() == [[2, 3]] * 199


def test_an_error_comes_at_once_and_after_the_tokens_before_it(busy):
    busy.delivery.deliver([(busy.sequences[0], JobFailed("a step failed"))])
    assert busy.read() == [[2, 3]]
    with pytest.raises(JobFailed):
        asyncio.run(busy.delivery.queues[busy.sequences[0]].take())


def test_steps_merge_with_their_logprobs():
    queue, scores = delivery.OutputQueue(), [TokenLogprob(token, -1.0) for token in range(4)]
    queue.steps = [
        Step(prefilled=1, prompt_scores=scores[:1]),
        Step([2], cached_tokens=5, scores=scores[2:3], prompt_scores=scores[1:2]),
        Step([3], cached_tokens=5, scores=scores[3:]),
    ]
    queue.ready.set()
    assert asyncio.run(queue.take()) == Step([2, 3], 0, 5, scores[2:], scores[:2])
