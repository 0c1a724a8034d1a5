"""One answer on its way from the queue, through the backend, to the mailbox."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import aclosing

from tokenwire_backends import EngineDead, Step, TextStep, Unsupported
from tokenwire_server.admission import Admission, Ticket
from tokenwire_server.errors import CallError, Reason
from tokenwire_server.model import ServedModel
from tokenwire_server.request.plan import Plan
from tokenwire_server.stream.answer import Answer, Delta, TextAnswer
from tokenwire_server.stream.mailbox import Mailbox
from tokenwire_server.telemetry.logs import log_failure
from tokenwire_server.telemetry.record import Record
from tokenwire_server.telemetry.reporter import Telemetry


class Generations:
    """The answers under way on a loaded model."""

    def __init__(
        self, model: ServedModel, telemetry: Telemetry, on_death: Callable[[EngineDead], None]
    ) -> None:
        self.model = model
        self.telemetry = telemetry
        self.on_death = on_death
        self.admission = Admission(model.facts.max_concurrent, model.max_queue)
        self.live: set[Generation] = set()

    def fail_all(self, reason: Reason, message: str) -> None:
        for generation in self.live:
            generation.fail(CallError(reason, message))


class Generation:
    """Runs in a task of its own, apart from its reader. However slow that reader is, the engine
    goes on, and a stop sequence frees the slot at once."""

    def __init__(self, owner: Generations, plan: Plan, record: Record) -> None:
        """Raises `CallError` if the queue is full."""
        self._owner, self._plan, self._record = owner, plan, record
        self.mailbox = Mailbox(plan.min_chunk_tokens)
        self.prefilled_tokens = 0
        self._ticket: Ticket | None = None
        self._task: asyncio.Task[None] | None = None
        if plan.ending:
            self._put(Delta([], "", plan.ending))
            return
        self._ticket = ticket = owner.admission.enter(plan.priority, record.deadline)
        record.admitted = record.elapsed()
        owner.telemetry.admitted(owner.admission)
        self.mailbox.put_text(plan.echo)
        self._task = asyncio.create_task(self._run(ticket))
        # Not a `finally` in the task, which never runs if that is cancelled before its start.
        self._task.add_done_callback(lambda _: self._leave(ticket))
        owner.live.add(self)

    @property
    def queue_position(self) -> int:
        return self._owner.admission.position(self._ticket) if self._ticket else 0

    def fail(self, error: CallError) -> None:
        if self._task and self._task.cancel():
            self.mailbox.fail(error)

    def cancel(self) -> None:
        """Does not await: once a write has failed, gRPC never resumes the handler that called."""
        if self._task:
            self._task.cancel()
        self.mailbox.discard()

    def _leave(self, ticket: Ticket) -> None:
        owner = self._owner
        owner.live.remove(self)
        owner.admission.leave(ticket)
        owner.telemetry.load_changed(owner.admission)

    async def _run(self, ticket: Ticket) -> None:
        try:
            await ticket.turn
            self._record.started = self._record.elapsed()
            await self._pump()
        except CallError as error:
            self.mailbox.fail(error)
        except Unsupported as error:
            self.mailbox.fail(self._owner.model.unsupported(error.field, str(error)))
        except EngineDead as error:
            self.mailbox.fail(CallError(Reason.ENGINE_DEAD, "the engine has died"))
            self._owner.on_death(error)
        except Exception as error:
            log_failure(f"request {self._record.request_id!a}", error)
            message = "generation failed; see the server's log"
            self.mailbox.fail(CallError(Reason.JOB_FAILED, message))

    async def _pump(self) -> None:
        plan, record, telemetry = self._plan, self._record, self._owner.telemetry
        async with aclosing(self._owner.model.backend.generate(plan.job)) as steps:
            async for step in steps:
                for delta in self._deltas(step):
                    record.last_token = record.elapsed()
                    if record.first_token is None:
                        record.first_token = record.last_token
                        telemetry.first_token(record)
                    record.completion_tokens += delta.token_count
                    telemetry.totals.output_tokens += delta.token_count
                    delta.text = plan.hooks.on_output(delta.text, last=delta.ending is not None)
                    self._put(delta)
                    if delta.ending:
                        return
        raise RuntimeError("the backend stopped before the answer had ended")

    def _deltas(self, step: Step | TextStep) -> Iterable[Delta]:
        answer = self._plan.answer
        if isinstance(step, Step):
            assert isinstance(answer, Answer)
            self.prefilled_tokens = self._record.prompt_tokens if step.token_ids else step.prefilled
            return map(answer.feed, step.token_ids)  # Lazy, so none is fed after the ending.
        assert isinstance(answer, TextAnswer)
        self._record.prompt_tokens = step.prompt_tokens or self._record.prompt_tokens
        return [answer.feed(step)]

    def _put(self, delta: Delta) -> None:
        if delta.ending:
            self._record.finish_reason = delta.ending.reason.name
        self.mailbox.put(delta)
