"""A call's answer on its way from the queue, through the backend, to the mailbox."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import aclosing

from tokenwire_backends import EngineDead, JobFailed, Score, Step, TextStep, Unsupported
from tokenwire_server.admission import Admission, Ticket
from tokenwire_server.errors import CallError, Reason
from tokenwire_server.model import ServedModel
from tokenwire_server.planning.plan import Choice, Plan
from tokenwire_server.stream.answer import Answer, TextAnswer
from tokenwire_server.stream.delta import Delta
from tokenwire_server.stream.mailbox import Mailbox
from tokenwire_server.telemetry.logs import log_failure
from tokenwire_server.telemetry.record import Record
from tokenwire_server.telemetry.reporter import Telemetry

# A delta is never split between messages, so with its logprobs it must be far below their limit.
_MOST_TOKENS_IN_A_DELTA = 64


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
    """Each choice runs in a task of its own, apart from the reader. However slow that reader is,
    the engine goes on, and a stop sequence frees the slot at once."""

    def __init__(self, owner: Generations, plan: Plan, record: Record) -> None:
        """Raises `CallError` if the queue has no room for all the choices."""
        self._owner, self._record = owner, record
        self.mailbox = Mailbox(plan.min_chunk_tokens, len(plan.choices))
        self.prefilled_tokens = 0
        self._tickets: dict[asyncio.Task[None], Ticket] = {}
        if plan.ending:
            self._put(Delta([], "", plan.ending))
            return
        owner.admission.check_room(len(plan.choices))
        record.admitted = record.elapsed()
        if plan.job.prompt_logprobs is not None:
            self.mailbox.put_prompt_scores([Score(plan.job.prompt_ids[0], None)])
        for choice in plan.choices:
            self.mailbox.put_echo(plan.echo, choice.job.choice)
            ticket = owner.admission.enter(plan.priority, record.deadline)
            task = asyncio.create_task(self._run(choice, ticket))
            # Not a `finally` in the task, which never runs if that is cancelled before its start.
            task.add_done_callback(self._leave)
            self._tickets[task] = ticket
        owner.live.add(self)
        owner.telemetry.admitted(owner.admission)

    @property
    def queue_position(self) -> int:
        return min(map(self._owner.admission.position, self._tickets.values()), default=0)

    def fail(self, error: CallError) -> None:
        """Fails the whole call, unless each choice has already ended."""
        if sum(task.cancel() for task in self._tickets):
            self.mailbox.fail(error)

    def cancel(self) -> None:
        """Does not await: once a write has failed, gRPC never resumes the handler that called."""
        for task in self._tickets:
            task.cancel()
        self.mailbox.discard()

    def _leave(self, task: asyncio.Task[None]) -> None:
        owner = self._owner
        owner.admission.leave(self._tickets.pop(task))
        owner.telemetry.load_changed(owner.admission)
        if not self._tickets:
            owner.live.remove(self)

    async def _run(self, choice: Choice, ticket: Ticket) -> None:
        record = self._record
        try:
            await ticket.turn
            record.started = record.started or record.elapsed()
            await self._pump(choice)
        except CallError as error:
            self.fail(error)
        except Unsupported as error:
            self.fail(self._owner.model.unsupported(error.field, str(error)))
        except EngineDead as error:
            self.fail(CallError(Reason.ENGINE_DEAD, "the engine has died"))
            self._owner.on_death(error)
        except Exception as error:
            log_failure(f"request {record.request_id!a}", error)
            self.fail(CallError(Reason.JOB_FAILED, "generation failed; see the server's log"))

    async def _pump(self, choice: Choice) -> None:
        record, telemetry = self._record, self._owner.telemetry
        async with aclosing(self._owner.model.backend.generate(choice.job)) as steps:
            async for step in steps:
                for delta in self._deltas(choice, step):
                    record.last_token = record.elapsed()
                    if record.first_token is None:
                        record.first_token = record.last_token
                        telemetry.first_token(record)
                    record.completion_tokens += delta.token_count
                    telemetry.totals.output_tokens += delta.token_count
                    delta.text = choice.hooks.on_output(delta.text, last=delta.ending is not None)
                    self._put(delta)
                    if delta.ending:
                        return
        raise JobFailed("the backend stopped before the answer had ended")

    def _deltas(self, choice: Choice, step: Step | TextStep) -> Iterator[Delta]:
        """Lazy, so that no token is fed after the ending."""
        answer = choice.answer
        if isinstance(step, TextStep):
            assert isinstance(answer, TextAnswer)
            self._record.prompt_tokens = step.prompt_tokens or self._record.prompt_tokens
            yield answer.feed(step)
            return
        assert isinstance(answer, Answer)
        self.prefilled_tokens = self._record.prompt_tokens if step.token_ids else step.prefilled
        if not choice.job.choice:  # The prompt counts once, and the others borrow it from this one.
            self._record.cached_tokens = step.cached_tokens
        if step.prompt_scores:
            self.mailbox.put_prompt_scores(step.prompt_scores)
        # A hook sees one token's text at a time, as it does when a stream is resumed.
        most = 1 if choice.hooks.see_output else _MOST_TOKENS_IN_A_DELTA
        for start in range(0, len(step.token_ids), most):
            delta = answer.feed_all(step.token_ids[start : start + most])
            delta.choice = choice.job.choice
            delta.scores = step.scores[start : start + len(delta.token_ids)]
            yield delta

    def _put(self, delta: Delta) -> None:
        if delta.ending:
            self._record.finish_reasons.append(delta.ending.reason.name)
        self.mailbox.put(delta)
