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

# Readers are woken so seldom that the event loop works for about this share of the time.
_BUSY_SHARE = 0.25
# Whatever else has kept it busy, a pause is no longer than this for each reader that was woken.
_MOST_SECONDS_PER_READER = 0.001


class Outbox:
    """It holds one job's results until its reader takes them."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.error: Exception | None = None
        self.flowing = False  # The reader has had its first token.
        self.ready = asyncio.Event()

    async def take(self) -> Step:
        """Return all that has come as one step. An error is raised after the steps before it."""
        if not self.error:
            await self.ready.wait()
            self.ready.clear()
        steps, self.steps = self.steps, []
        if self.error and not steps:
            raise self.error
        step = steps[0] if len(steps) == 1 else _merge(steps)
        self.flowing = self.flowing or bool(step.token_ids)
        return step


class Delivery:
    """It belongs to the event loop. A job's first token, its last and its error never wait."""

    def __init__(self) -> None:
        self.outboxes: dict[Sequence, Outbox] = {}
        self._held: dict[Outbox, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._paused_until = 0.0
        self._cpu_seconds = 0.0  # What this thread had used when it last woke the readers.

    def deliver(self, outcomes: Iterable[tuple[Sequence, Step | Exception]]) -> None:
        for sequence, result in outcomes:
            if not (outbox := self.outboxes.get(sequence)):
                continue
            if isinstance(result, Step):
                outbox.steps.append(result)
                # The engine may have finished it in a later step, which only wakes it early.
                if outbox.flowing and not sequence.finished:
                    self._held[outbox] = None
                    continue
            else:
                outbox.error = outbox.error or result
            outbox.ready.set()
        events = asyncio.get_running_loop()
        if events.time() >= self._paused_until:
            self._wake_held()
        elif self._held and not self._timer:
            self._timer = events.call_at(self._paused_until, self._wake_held)

    def _wake_held(self) -> None:
        if self._timer:
            self._timer.cancel()
        for outbox in self._held:
            if outbox.steps:
                outbox.ready.set()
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
        [score for step in steps for score in step.scores],
        [score for step in steps for score in step.prompt_scores],
    )
