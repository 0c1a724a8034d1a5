"""Hand each step's results to the jobs' readers, without letting them crowd out the engine.

A message to a caller costs many times what a token does, and the event loop shares the GIL with the
engine thread. So when the event loop grows busy, readers are woken less often, and each gets the
tokens of several steps at once.
"""

import asyncio
import time
from collections.abc import Iterable

from tokenwire_backends.interface import Step
from tokenwire_backends.runtime.sequence import Sequence

# Readers are woken just seldom enough to keep the event loop busy for this share of the time.
_BUSY_SHARE = 0.25
# Whatever else has kept the event loop busy, a pause is at most this long for each woken reader.
_MOST_SECONDS_PER_READER = 0.001


class OutputQueue:
    """A queue that holds one job's results until its reader takes them."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.error: Exception | None = None
        self.past_first_token = False  # It turns true once the reader has had its first token.
        self.ready = asyncio.Event()

    async def take(self) -> Step:
        """Return all queued steps merged into one. Raise an error after the steps before it."""
        if not self.error:
            await self.ready.wait()
            self.ready.clear()
        steps, self.steps = self.steps, []
        if self.error and not steps:
            raise self.error
        step = steps[0] if len(steps) == 1 else _merge(steps)
        self.past_first_token = self.past_first_token or bool(step.token_ids)
        return step


class Delivery:
    """The output queues of all jobs, which only the event loop may use.

    A job's first token, its last token and its error are never delayed.
    """

    def __init__(self) -> None:
        self.queues: dict[Sequence, OutputQueue] = {}
        self._held: dict[OutputQueue, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._paused_until = 0.0
        # This thread had used this much CPU time when it last woke the readers.
        self._cpu_seconds = 0.0

    def deliver(self, outcomes: Iterable[tuple[Sequence, Step | Exception]]) -> None:
        for sequence, result in outcomes:
            if not (queue := self.queues.get(sequence)):
                continue
            if isinstance(result, Step):
                queue.steps.append(result)
                # The engine may have finished the sequence in a later step, which only wakes its
                # reader early.
                if queue.past_first_token and not sequence.finished:
                    self._held[queue] = None
                    continue
            else:
                queue.error = queue.error or result
            queue.ready.set()
        events = asyncio.get_running_loop()
        if events.time() >= self._paused_until:
            self._wake_held()
        elif self._held and not self._timer:
            self._timer = events.call_at(self._paused_until, self._wake_held)

    def _wake_held(self) -> None:
        if self._timer:
            self._timer.cancel()
        for queue in self._held:
            if queue.steps:
                queue.ready.set()
        before, self._cpu_seconds = self._cpu_seconds, time.thread_time()
        pause = (self._cpu_seconds - before) / _BUSY_SHARE
        pause = min(pause, len(self._held) * _MOST_SECONDS_PER_READER)
        self._paused_until = asyncio.get_running_loop().time() + pause
        self._held, self._timer = {}, None


def _merge(steps: list[Step]) -> Step:
    return Step(
        [token for step in steps for token in step.token_ids],
        steps[-1].prefilled,
        steps[-1].cached_tokens,
        [logprob for step in steps for logprob in step.scores],
        [logprob for step in steps for logprob in step.prompt_scores],
    )
