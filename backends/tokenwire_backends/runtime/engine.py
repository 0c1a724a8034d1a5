"""A `Backend` for any `StepLoop`: the loop on its own thread, bridged to the event loop."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Literal, TypeAlias

from tokenwire_backends.errors import EngineDead, first_line
from tokenwire_backends.interface import EngineStats, Job, ModelInfo, Step, Tokenizer
from tokenwire_backends.runtime.delivery import Delivery, OutputQueue
from tokenwire_backends.runtime.loop import StepLoop
from tokenwire_backends.runtime.sequence import Sequence

_Message: TypeAlias = tuple[Literal["add", "remove"], Sequence] | Literal["ping", "close"]

# An idle engine waits this share of a step's duration for each further request of a burst.
_BATCH_WAIT_SHARE = 0.1
_MAX_BATCH_WAIT_SECONDS = 0.002
_LONGEST_BURST = 16


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    tokenizer: Tokenizer
    loop: StepLoop


class BatchedBackend:
    """A backend whose step loop runs on the engine thread.

    The two threads share only `_input_queue`; results come back through the event loop.
    """

    facts: ModelInfo
    tokenizer: Tokenizer

    def __init__(self, load_model: Callable[[], LoadedModel]) -> None:
        self._load_model = load_model
        # Messages stay in order, so a cancelled job frees its slot before a later one asks for it.
        self._input_queue: SimpleQueue[_Message] = SimpleQueue()
        self._delivery = Delivery()
        self._ping_replies: asyncio.Queue[EngineStats | None] = asyncio.Queue()
        self._fatal_error: BaseException | None = None
        self._stopped = asyncio.Event()

    async def load(self) -> None:
        loaded: Future[LoadedModel] = Future()
        loaded.set_running_or_notify_cancel()
        arguments = (asyncio.get_running_loop(), loaded)
        threading.Thread(target=self._work, args=arguments, name="engine", daemon=True).start()
        model = await asyncio.wrap_future(loaded)
        self.facts, self.tokenizer = model.info, model.tokenizer

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        self._check_alive()
        sequence = Sequence.of(job)
        queue = self._delivery.queues[sequence] = OutputQueue()
        self._input_queue.put(("add", sequence))
        try:
            remaining = job.max_tokens - len(job.resumed_ids)
            while remaining > 0:
                step = await queue.take()
                yield step
                remaining -= len(step.token_ids)
                if not job.ending_ids.isdisjoint(step.token_ids):
                    return
        finally:
            del self._delivery.queues[sequence]
            self._input_queue.put(("remove", sequence))

    async def ping(self) -> EngineStats:
        """Return the stats that the engine thread sends between two steps."""
        self._check_alive()
        self._input_queue.put("ping")
        stats = await self._ping_replies.get()
        self._check_alive()
        assert stats
        return stats

    async def close(self) -> None:
        self._input_queue.put("close")
        await self._stopped.wait()

    def _check_alive(self) -> None:
        if self._fatal_error:
            raise EngineDead(first_line(self._fatal_error)) from self._fatal_error

    def _mark_dead(self, cause: BaseException) -> None:
        self._fatal_error = self._fatal_error or cause
        self._ping_replies.put_nowait(None)
        for sequence in self._delivery.queues:
            error = EngineDead(first_line(cause))
            error.__cause__ = cause
            self._delivery.deliver([(sequence, error)])

    # What follows runs on the engine thread.

    def _work(self, events: asyncio.AbstractEventLoop, loaded: Future[LoadedModel]) -> None:
        try:
            # Loading here too keeps the engine to one OpenMP team; each thread would get its own.
            model = self._load_model()
            with closing(model.loop) as loop:
                loaded.set_result(model)
                self._serve(loop, events)
        except BaseException as error:
            if not loaded.done():
                loaded.set_exception(error)
            events.call_soon_threadsafe(self._mark_dead, error)
        finally:
            events.call_soon_threadsafe(self._stopped.set)

    def _serve(self, loop: StepLoop, events: asyncio.AbstractEventLoop) -> None:
        step_seconds = 0.0
        while True:
            batch_wait = min(step_seconds * _BATCH_WAIT_SHARE, _MAX_BATCH_WAIT_SECONDS)
            for message in self._messages(wait=loop.idle, batch_wait=batch_wait):
                match message:
                    case "add", sequence:
                        loop.add(sequence)
                    case "remove", sequence:
                        loop.remove(sequence)
                    case "ping":
                        events.call_soon_threadsafe(self._ping_replies.put_nowait, loop.stats())
                    case "close":
                        events.call_soon_threadsafe(
                            self._mark_dead, EngineDead("the engine is closed")
                        )
                        return
            if not loop.idle:
                started = time.perf_counter()
                if outcomes := loop.step():
                    events.call_soon_threadsafe(self._delivery.deliver, outcomes)
                step_seconds = time.perf_counter() - started

    def _messages(self, *, wait: bool, batch_wait: float) -> Iterator[_Message]:
        """Yield the queued messages. With `wait`, block for the first and collect its burst.

        A request that misses a step by a millisecond waits for that whole step, and then needs one
        more at the end. So an idle engine waits `batch_wait` seconds for each further message.
        """
        if wait:
            yield self._input_queue.get()
            with suppress(Empty):
                for _ in range(_LONGEST_BURST):
                    yield self._input_queue.get(timeout=batch_wait)
        while not self._input_queue.empty():
            yield self._input_queue.get()
