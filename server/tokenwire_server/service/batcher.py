"""The queue of an embedding model or a reranker, whose batches hold the inputs of many calls."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokenwire_backends import EngineDead, JobFailed
from tokenwire_backends.pooling import PoolingBackend, PoolingInput, Vectors
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, overloaded
from tokenwire_server.core.model import ServedModel
from tokenwire_server.service.admission import RETRY_SECONDS
from tokenwire_server.telemetry.logs import log_failure
from tokenwire_server.telemetry.record import Record
from tokenwire_server.telemetry.reporter import Telemetry

# While one batch runs, the next waits in the engine, so that it never idles for the event loop.
_BATCHES_IN_FLIGHT = 2


@dataclass(eq=False, slots=True)
class _Call:
    inputs: Sequence[PoolingInput]
    record: Record
    waiting_tokens: int
    taken: int = 0  # This many of the first inputs have gone into a batch.
    outputs: dict[int, Vectors] = field(default_factory=dict)
    finished: asyncio.Future[None] = field(default_factory=asyncio.Future)


class _Item(NamedTuple):
    call: _Call
    place: int

    @property
    def input(self) -> PoolingInput:
        return self.call.inputs[self.place]


class Batcher:
    """It belongs to the event loop.

    Calls take turns to give a batch one input each, so a query never waits for a bulk request.
    """

    def __init__(
        self,
        backend: PoolingBackend,
        model: ServedModel,
        telemetry: Telemetry,
        on_death: Callable[[EngineDead], None],
    ) -> None:
        self.model, self._backend = model, backend
        self._telemetry, self._on_death = telemetry, on_death
        self._batch_tokens = backend.batch_tokens
        self._queue_tokens = model.max_queue * limits.TOKENS_PER_QUEUE_PLACE
        self._calls: set[_Call] = set()
        self._queue: deque[_Call] = deque()  # It is empty unless all batches are in flight.
        self._batches: set[asyncio.Task[None]] = set()
        self._running = self._running_tokens = self._waiting = self._waiting_tokens = 0
        self._batch_seconds = 0.0

    async def run(self, inputs: Sequence[PoolingInput], record: Record) -> list[Vectors]:
        """Return each input's output, or raise `CallError`. Cancelling it drops those that wait."""
        call = _Call(inputs, record, sum(len(each.token_ids) for each in inputs))
        self.check_room(call.waiting_tokens)
        record.admitted = record.elapsed()
        self._telemetry.admitted()
        self._calls.add(call)
        self._queue.append(call)
        self._count_waiting(call, len(inputs), 0)
        self._dispatch()
        try:
            await call.finished
        finally:
            self._calls.remove(call)
            self._dequeue(call)
        self._telemetry.prompt_computed(record)
        return [call.outputs[place] for place in range(len(inputs))]

    def check_room(self, tokens: int = 1) -> None:
        """Raise unless a call of this many tokens can start now, or fits into the queue."""
        has_room = self._waiting_tokens + self._counted(tokens) <= self._queue_tokens
        if len(self._batches) == _BATCHES_IN_FLIGHT and not (has_room and self._queue_tokens):
            least, most = RETRY_SECONDS
            message = f"{self._waiting} inputs wait, and fill the queue; try another replica"
            raise overloaded(message, min(max(self._batch_seconds, least), most))

    def refuse_waiting(self, reason: Reason, message: str) -> None:
        for call in [call for call in self._queue if not call.taken]:
            self._fail(call, CallError(reason, message))

    def fail_all(self, reason: Reason, message: str) -> None:
        for call in self._calls:
            self._fail(call, CallError(reason, message))

    def _counted(self, tokens: int) -> int:
        """A call counts for at most half of the queue, so that even the largest leaves room."""
        return min(tokens, self._queue_tokens // 2)

    def _count_waiting(self, call: _Call, more_inputs: int, tokens_before: int) -> None:
        self._waiting += more_inputs
        self._waiting_tokens += self._counted(call.waiting_tokens) - self._counted(tokens_before)

    def _dispatch(self) -> None:
        while len(self._batches) < _BATCHES_IN_FLIGHT and (batch := self._next_batch()):
            self._batches.add(asyncio.create_task(self._run_batch(batch)))
        self._report_load()

    def _next_batch(self) -> list[_Item]:
        """Fill a batch up to its token budget. An input that exceeds it goes alone."""
        batch: list[_Item] = []
        room, now = self._batch_tokens, time.monotonic()
        while self._queue and len(batch) < self.model.info.max_concurrent:
            call = self._queue[0]
            # The service cancels a call at its deadline, but that timer may not have run yet.
            if call.finished.done() or now >= call.record.deadline:
                self._dequeue(call)
                continue
            tokens = len(call.inputs[call.taken].token_ids)
            if batch and tokens > room:
                break
            batch.append(_Item(call, call.taken))
            call.record.started = call.record.started or call.record.elapsed()
            call.taken, call.waiting_tokens = call.taken + 1, call.waiting_tokens - tokens
            self._count_waiting(call, -1, call.waiting_tokens + tokens)
            room -= tokens
            self._queue.popleft()
            if call.taken < len(call.inputs):
                self._queue.append(call)
        self._running += len(batch)
        self._running_tokens += self._batch_tokens - room
        return batch

    async def _run_batch(self, batch: list[_Item]) -> None:
        started = time.monotonic()
        try:
            await self._compute(batch)
        except EngineDead as error:
            self._on_death(error)
            self.fail_all(Reason.ENGINE_DEAD, "the engine has died")
        self._batch_seconds = time.monotonic() - started
        self._running -= len(batch)
        self._running_tokens -= sum(len(item.input.token_ids) for item in batch)
        self._batches.discard(asyncio.current_task())
        self._dispatch()

    async def _compute(self, batch: list[_Item]) -> None:
        """If a batch fails, each input runs alone, so that only the one at fault fails its call."""
        try:
            outputs = await self._backend.pool([item.input for item in batch])
            if not np.isfinite(outputs).all():
                raise JobFailed("the model gave a value that is not finite")
        except EngineDead:
            raise
        except Exception as error:
            if len(batch) == 1:
                log_failure(f"request {batch[0].call.record.request_id!a}", error)
                failure = CallError(Reason.JOB_FAILED, "the model failed; see the server's log")
                self._fail(batch[0].call, failure)
            for item in batch:
                if not item.call.finished.done():
                    await self._compute([item])
            return
        for (call, place), output in zip(batch, outputs, strict=True):
            call.outputs[place] = output
            if len(call.outputs) == len(call.inputs) and not call.finished.done():
                call.finished.set_result(None)

    def _fail(self, call: _Call, error: CallError) -> None:
        self._dequeue(call)
        if not call.finished.done():
            call.finished.set_exception(error)

    def _dequeue(self, call: _Call) -> None:
        if tokens := call.waiting_tokens:
            self._queue.remove(call)
            call.waiting_tokens = 0
            self._count_waiting(call, call.taken - len(call.inputs), tokens)
            self._report_load()

    def _report_load(self) -> None:
        tokens = self._running_tokens + self._waiting_tokens
        demand = tokens / (_BATCHES_IN_FLIGHT * self._batch_tokens)
        self._telemetry.load_changed(self._running, self._waiting, demand)
