"""A call's hold on a generating engine: a task for each slot that it has or waits for."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenwire_backends import EngineDead, Unsupported
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.model import ServedModel
from tokenwire_server.service.admission import Admission, Ticket
from tokenwire_server.telemetry.logs import log_failure
from tokenwire_server.telemetry.record import Record
from tokenwire_server.telemetry.reporter import Telemetry


@dataclass(frozen=True)
class Engine:
    """A loaded backend, and what all calls on it share."""

    backend: Any  # Its steps are those that the chosen kind of `Generation` reads.
    model: ServedModel
    admission: Admission
    telemetry: Telemetry
    on_death: Callable[[EngineDead], None]
    calls: "set[EngineCall]" = field(default_factory=set)

    def check_room(self) -> None:
        self.admission.check_room()

    def refuse_waiting(self, reason: Reason, message: str) -> None:
        self.admission.refuse_waiting(reason, message)

    def fail_all(self, reason: Reason, message: str) -> None:
        for call in self.calls:
            call.fail(CallError(reason, message))


class EngineCall(ABC):
    def __init__(self, engine: Engine, record: Record) -> None:
        self.engine, self._record = engine, record
        self._tickets: dict[asyncio.Task[None], Ticket] = {}

    @property
    def queue_position(self) -> int:
        return min(map(self.engine.admission.position, self._tickets.values()), default=0)

    def fail(self, error: CallError) -> None:
        """Fail the whole call, unless each of its tasks has already ended."""
        if sum(task.cancel() for task in self._tickets):
            self._failed(error)

    def cancel(self) -> None:
        """It must not await, since gRPC never resumes a handler once one of its writes failed."""
        for task in self._tickets:
            task.cancel()

    @abstractmethod
    def _failed(self, error: CallError) -> None:
        """Pass the error on to the caller."""

    def _start(self, works: Sequence[Callable[[], Awaitable[None]]], priority: int) -> None:
        """Run each work once it has a slot. Raise `CallError` unless the queue has room for all."""
        engine, record, admission = self.engine, self._record, self.engine.admission
        admission.check_room(len(works))
        record.admitted = record.elapsed()
        for work in works:
            ticket = admission.enter(priority, record.deadline)
            task = asyncio.create_task(self._run(work, ticket))
            # A `finally` in the task would never run if that were cancelled before its start.
            task.add_done_callback(self._leave)
            self._tickets[task] = ticket
        engine.calls.add(self)
        engine.telemetry.admitted()
        engine.telemetry.load_changed(admission.running, admission.waiting)

    def _leave(self, task: asyncio.Task[None]) -> None:
        engine = self.engine
        engine.admission.leave(self._tickets.pop(task))
        engine.telemetry.load_changed(engine.admission.running, engine.admission.waiting)
        if not self._tickets:
            engine.calls.remove(self)

    async def _run(self, work: Callable[[], Awaitable[None]], ticket: Ticket) -> None:
        record = self._record
        try:
            await ticket.turn
            record.started = record.started or record.elapsed()
            await work()
        except CallError as error:
            self.fail(error)
        except Unsupported as error:
            self.fail(self.engine.model.unsupported(error.field, str(error)))
        except EngineDead as error:
            self.fail(CallError(Reason.ENGINE_DEAD, "the engine has died"))
            self.engine.on_death(error)
        except Exception as error:
            log_failure(f"request {record.request_id!a}", error)
            self.fail(CallError(Reason.JOB_FAILED, "generation failed; see the server's log"))
