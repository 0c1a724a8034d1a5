"""A call's hold on a generating engine: a task for each slot that it has or waits for."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tokenwire_backends import EngineDead, Job, Step, Unsupported
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.tenants import Tenant
from tokenwire_server.service.admission import Admission, Call, Ticket
from tokenwire_server.service.preemption import JobRun
from tokenwire_server.service.rate_limits import RateLimits
from tokenwire_server.telemetry.logs import log_failure
from tokenwire_server.telemetry.record import Record
from tokenwire_server.telemetry.reporter import Telemetry

Work: TypeAlias = Callable[[Ticket], Awaitable[None]]


@dataclass(frozen=True)
class Engine:
    """A loaded backend, and what all calls on it share."""

    backend: Any  # Its steps are those that the chosen kind of `Generation` reads.
    model: ServedModel
    admission: Admission
    rate_limits: RateLimits
    telemetry: Telemetry
    on_death: Callable[[EngineDead], None]
    calls: "set[EngineCall]" = field(default_factory=set)

    def check_room(self, tenant: Tenant) -> None:
        self.admission.check_room(tenant)

    def admit(self, record: Record, priority: int, input_tokens: int, places: int = 1) -> Call:
        """Make room in the queue for a call, which must enter at once, or raise `CallError`."""
        self.rate_limits.check(record.tenant, input_tokens)
        self.admission.make_room(record.tenant, places)
        return Call(record.tenant, priority, record.deadline, input_tokens)

    def report_load(self) -> None:
        self.telemetry.load_changed(self.admission.running, self.admission.waiting)

    def refuse_waiting(self, reason: Reason, message: str) -> None:
        self.admission.refuse_waiting(reason, message)

    def fail_all(self, reason: Reason, message: str) -> None:
        for call in self.calls:
            call.fail(CallError(reason, message))


class EngineCall(ABC):
    def __init__(self, engine: Engine, call: Call, record: Record) -> None:
        self.engine, self._call, self._record = engine, call, record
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

    def _start(self, work: Work) -> None:
        """Run the work once it has a slot."""
        engine, record = self.engine, self._record
        if record.admitted is None:
            record.admitted = record.elapsed()
            engine.telemetry.admitted()
        ticket = engine.admission.enter(self._call)
        task = asyncio.create_task(self._run(work, ticket))
        # A `finally` in the task would never run if that were cancelled before its start.
        task.add_done_callback(self._leave)
        self._tickets[task] = ticket
        engine.calls.add(self)
        engine.report_load()

    def _token_steps(
        self, job: Job, ticket: Ticket, max_step_tokens: int, *, preemptible: bool
    ) -> AsyncGenerator[Step, None]:
        run = JobRun(job, ticket, self.engine.admission, preemptible=preemptible)
        return run.steps(self.engine.backend, self._requeue, max_step_tokens)

    async def _requeue(self, ticket: Ticket) -> None:
        self.engine.admission.requeue(ticket)
        self.engine.telemetry.totals.preemptions += 1
        self.engine.report_load()
        await ticket.granted

    def _leave(self, task: asyncio.Task[None]) -> None:
        engine = self.engine
        engine.admission.leave(self._tickets.pop(task))
        engine.report_load()
        if not self._tickets:
            engine.calls.remove(self)

    async def _run(self, work: Work, ticket: Ticket) -> None:
        record, call = self._record, self._call
        try:
            await ticket.granted
            # The tenant's other calls may have used up its limit while this one waited.
            if call.unpaid_tokens:
                self.engine.rate_limits.take(call.tenant, call.unpaid_tokens)
                call.unpaid_tokens = 0
            record.started = record.started or record.elapsed()
            await work(ticket)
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
