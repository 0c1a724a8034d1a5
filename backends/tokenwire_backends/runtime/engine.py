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
from tokenwire_backends.interface import EngineStats, Job, ModelFacts, Step, Tokenizer
from tokenwire_backends.runtime.delivery import Delivery, Outbox
from tokenwire_backends.runtime.loop import StepLoop
from tokenwire_backends.runtime.sequence import Sequence

_Message: TypeAlias = tuple[Literal["add", "remove"], Sequence] | Literal["ping", "close"]

_LINGER_SHARE = 0.1  # Of a step's duration.
_MAX_LINGER_SECONDS = 0.002
_LONGEST_BURST = 16


@dataclass(frozen=True)
class LoadedModel:
    facts: ModelFacts
    tokenizer: Tokenizer
    loop: StepLoop


class BatchedBackend:
    """The two threads share no state but `_inbox`: results come back through the event loop."""

    facts: ModelFacts
    tokenizer: Tokenizer

    def __init__(self, load_model: Callable[[], LoadedModel]) -> None:
        self._load_model = load_model
        # In order, so a job that is cancelled leaves its slot before a later one asks for it.
        self._inbox: SimpleQueue[_Message] = SimpleQueue()
        self._delivery = Delivery()
        self._pongs: asyncio.Queue[EngineStats | None] = asyncio.Queue()
        self._death: BaseException | None = None
        self._stopped = asyncio.Event()

    async def load(self) -> None:
        loaded: Future[LoadedModel] = Future()
        loaded.set_running_or_notify_cancel()
        arguments = (asyncio.get_running_loop(), loaded)
        threading.Thread(target=self._work, args=arguments, name="engine", daemon=True).start()
        model = await asyncio.wrap_future(loaded)
        self.facts, self.tokenizer = model.facts, model.tokenizer

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        self._check_alive()
        sequence = Sequence.of(job)
        outbox = self._delivery.outboxes[sequence] = Outbox()
        self._inbox.put(("add", sequence))
        try:
            remaining = job.max_tokens - len(job.resumed_ids)
            while remaining > 0:
                step = await outbox.take()
                yield step
                remaining -= len(step.token_ids)
                if not job.ending_ids.isdisjoint(step.token_ids):
                    return
        finally:
            del self._delivery.outboxes[sequence]
            self._inbox.put(("remove", sequence))

    async def ping(self) -> EngineStats:
        """The engine thread answers between two steps."""
        self._check_alive()
        self._inbox.put("ping")
        stats = await self._pongs.get()
        self._check_alive()
        assert stats
        return stats

    async def close(self) -> None:
        self._inbox.put("close")
        await self._stopped.wait()

    def _check_alive(self) -> None:
        if self._death:
            raise EngineDead(first_line(self._death)) from self._death

    def _die(self, cause: BaseException) -> None:
        self._death = self._death or cause
        self._pongs.put_nowait(None)
        for sequence in self._delivery.outboxes:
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
            events.call_soon_threadsafe(self._die, error)
        finally:
            events.call_soon_threadsafe(self._stopped.set)

    def _serve(self, loop: StepLoop, events: asyncio.AbstractEventLoop) -> None:
        step_seconds = 0.0
        while True:
            linger = min(step_seconds * _LINGER_SHARE, _MAX_LINGER_SECONDS)
            for message in self._messages(wait=loop.idle, linger=linger):
                match message:
                    case "add", sequence:
                        loop.add(sequence)
                    case "remove", sequence:
                        loop.remove(sequence)
                    case "ping":
                        events.call_soon_threadsafe(self._pongs.put_nowait, loop.stats())
                    case "close":
                        events.call_soon_threadsafe(self._die, EngineDead("the engine is closed"))
                        return
            if not loop.idle:
                started = time.perf_counter()
                if outcomes := loop.step():
                    events.call_soon_threadsafe(self._delivery.deliver, outcomes)
                step_seconds = time.perf_counter() - started

    def _messages(self, *, wait: bool, linger: float) -> Iterator[_Message]:
        """Requests come in bursts. An idle engine lingers while they do, since one that misses a
        step by a millisecond waits for all of it and then needs one more at the end."""
        if wait:
            yield self._inbox.get()
            with suppress(Empty):
                for _ in range(_LONGEST_BURST):
                    yield self._inbox.get(timeout=linger)
        while not self._inbox.empty():
            yield self._inbox.get()
