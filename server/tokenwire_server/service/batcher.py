"""The queue of an embedding model or a reranker, whose batches hold the inputs of many calls."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokenwire_backends import EngineDead, JobFailed
from tokenwire_backends.pooling import PoolingBackend, PoolingInput, Vectors
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.tenants import Tenant
from tokenwire_server.service.admission import queue_full
from tokenwire_server.service.rate_limits import RateLimits
from tokenwire_server.service.shares import Account, Shares
from tokenwire_server.telemetry.logs import log_failure
from tokenwire_server.telemetry.record import Record
from tokenwire_server.telemetry.reporter import Telemetry

# While one batch runs, the next waits in the engine, so that it never idles for the event loop.
_BATCHES_IN_FLIGHT = 2


@dataclass(eq=False, slots=True)
class _Call:
    inputs: Sequence[PoolingInput]
    record: Record
    account: Account["_Call"]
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
    """The queue of a pooling model. Only the event loop may use it.

    Each input of a batch comes from the tenant that has had the fewest tokens for its share. A
    tenant's calls take turns to give one, so a query never waits for a bulk request.
    """

    def __init__(
        self,
        backend: PoolingBackend,
        model: ServedModel,
        rate_limits: RateLimits,
        telemetry: Telemetry,
        on_death: Callable[[EngineDead], None],
    ) -> None:
        self.model, self._backend, self._rate_limits = model, backend, rate_limits
        self._telemetry, self._on_death = telemetry, on_death
        self._batch_tokens = backend.batch_tokens
        self._queue_tokens = model.max_queue * limits.TOKENS_PER_QUEUE_PLACE
        self._calls: set[_Call] = set()
        self._shares = Shares[_Call]()  # No call waits unless all batches are in flight.
        self._batches: set[asyncio.Task[None]] = set()
        self._running = self._running_tokens = self._waiting = self._waiting_tokens = 0
        self._batch_seconds = 0.0

    async def run(self, inputs: Sequence[PoolingInput], record: Record) -> list[Vectors]:
        """Return each input's output, or raise `CallError`. Cancelling it drops those that wait."""
        tenant, tokens = record.tenant, sum(len(each.token_ids) for each in inputs)
        self._rate_limits.check(tenant, tokens)
        self._make_room(tenant, tokens)
        call = _Call(inputs, record, self._shares.join(tenant), tokens)
        record.admitted = record.elapsed()
        self._telemetry.admitted()
        self._calls.add(call)
        call.account.queue.append(call)
        self._count_waiting(call, len(inputs), 0)
        self._dispatch()
        try:
            await call.finished
        finally:
            self._calls.remove(call)
            self._dequeue(call)
        self._telemetry.prompt_computed(record)
        return [call.outputs[place] for place in range(len(inputs))]

    def check_room(self, tenant: Tenant, tokens: int = 1) -> Account[_Call] | None:
        """Raise unless a call can start or may wait. Return the account that must make room."""
        if len(self._batches) < _BATCHES_IN_FLIGHT:
            return None
        if self._queue_tokens:
            if (missing := self._missing_room(tokens)) <= 0:
                return None
            if account := self._shares.holding_more(tenant, self._counted(tokens), missing):
                return account
        raise self._full()

    def refuse_waiting(self, reason: Reason, message: str) -> None:
        for call in [call for call in self._calls if not call.taken]:
            self._fail(call, CallError(reason, message))

    def fail_all(self, reason: Reason, message: str) -> None:
        for call in self._calls:
            self._fail(call, CallError(reason, message))

    def _make_room(self, tenant: Tenant, tokens: int) -> None:
        """Refuse the newest calls of the tenant that holds the most, but none that has begun."""
        account = self.check_room(tenant, tokens)
        for call in list(reversed(account.queue)) if account else ():
            if self._missing_room(tokens) > 0 and not call.taken:
                self._fail(call, self._full())

    def _missing_room(self, tokens: int) -> int:
        return self._waiting_tokens + self._counted(tokens) - self._queue_tokens

    def _full(self) -> CallError:
        return queue_full(f"{self._waiting} inputs wait, and fill the queue", self._batch_seconds)

    def _counted(self, tokens: int) -> int:
        """A call counts for at most half of the queue, so that even the largest leaves room."""
        return min(tokens, self._queue_tokens // 2)

    def _count_waiting(self, call: _Call, more_inputs: int, tokens_before: int) -> None:
        self._waiting += more_inputs
        more_tokens = self._counted(call.waiting_tokens) - self._counted(tokens_before)
        self._waiting_tokens += more_tokens
        call.account.held += more_tokens

    def _dispatch(self) -> None:
        while len(self._batches) < _BATCHES_IN_FLIGHT and (batch := self._next_batch()):
            self._batches.add(asyncio.create_task(self._run_batch(batch)))
        self._report_load()

    def _next_batch(self) -> list[_Item]:
        """Fill a batch up to its token budget. An input that exceeds it goes alone."""
        batch: list[_Item] = []
        room, now = self._batch_tokens, time.monotonic()
        while self._shares and len(batch) < self.model.info.max_concurrent:
            account = min(self._shares, key=lambda each: each.virtual_time)
            call = account.queue[0]
            # The service cancels a call at its deadline, but that timer may not have run yet.
            if call.finished.done() or now >= call.record.deadline:
                self._dequeue(call)
                continue
            tokens = len(call.inputs[call.taken].token_ids)
            if batch and tokens > room:
                break
            if not (call.taken or self._pays(call)):
                continue
            batch.append(_Item(call, call.taken))
            call.record.started = call.record.started or call.record.elapsed()
            call.taken, call.waiting_tokens = call.taken + 1, call.waiting_tokens - tokens
            self._count_waiting(call, -1, call.waiting_tokens + tokens)
            room -= tokens
            self._shares.charge(account, tokens)
            account.queue.popleft()
            if call.taken < len(call.inputs):
                account.queue.append(call)
            self._shares.close_if_idle(account)
        self._running += len(batch)
        self._running_tokens += self._batch_tokens - room
        return batch

    def _pays(self, call: _Call) -> bool:
        """The tenant's other calls may have used up its limit while this one waited."""
        try:
            self._rate_limits.take(call.record.tenant, call.waiting_tokens)
        except CallError as error:
            self._fail(call, error)
        return not call.finished.done()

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
            if len(outputs) != len(batch):
                raise JobFailed(f"the model gave {len(outputs)} outputs for {len(batch)} inputs")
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
            call.account.queue.remove(call)
            self._shares.close_if_idle(call.account)
            call.waiting_tokens = 0
            self._count_waiting(call, call.taken - len(call.inputs), tokens)
            self._report_load()

    def _report_load(self) -> None:
        tokens = self._running_tokens + self._waiting_tokens
        demand = tokens / (_BATCHES_IN_FLIGHT * self._batch_tokens)
        self._telemetry.load_changed(self._running, self._waiting, demand)
