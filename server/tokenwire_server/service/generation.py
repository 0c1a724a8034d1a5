"""A call's answer on its way from the queue, through the backend, to the output buffer."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from tokenwire_backends import EngineDead, JobFailed, Step, TextStep, TokenLogprob, Unsupported
from tokenwire_backends.errors import ConstraintFailed
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import Delta
from tokenwire_server.postprocess.answer import Answer, TextAnswer
from tokenwire_server.postprocess.buffer import OutputBuffer
from tokenwire_server.preprocess import grammar
from tokenwire_server.preprocess.pipeline import AnswerT, Choice, Plan
from tokenwire_server.schemas.check import violated
from tokenwire_server.service.admission import Admission, Ticket
from tokenwire_server.telemetry.logs import log_failure
from tokenwire_server.telemetry.record import Record
from tokenwire_server.telemetry.reporter import Telemetry

StepT = TypeVar("StepT", Step, TextStep)

# A delta is never split between messages, so with its logprobs it must be far below their limit.
_MOST_TOKENS_IN_A_DELTA = 64


@dataclass(frozen=True)
class Engine:
    """A loaded backend, and what all generations on it share."""

    backend: Any  # Its steps are those that the chosen kind of `Generation` reads.
    model: ServedModel
    admission: Admission
    telemetry: Telemetry
    on_death: Callable[[EngineDead], None]
    generations: "set[Generation[Any, Any]]" = field(default_factory=set)


class Generation(ABC, Generic[StepT, AnswerT]):
    """Each choice runs in a task of its own, apart from the reader. However slow that reader is,
    the engine goes on, and a stop sequence frees the slot at once."""

    def __init__(self, engine: Engine, plan: Plan, record: Record) -> None:
        """It raises `CallError` if the queue has no room for all the choices."""
        self.engine, self._record, admission = engine, record, engine.admission
        self.buffer = OutputBuffer(plan.min_chunk_tokens, len(plan.choices))
        self.prefilled_tokens, self._constraint_field = 0, plan.constraint_field
        self._tickets: dict[asyncio.Task[None], Ticket] = {}
        if plan.ending:
            self._put(Delta([], "", plan.ending))
            return
        admission.check_room(len(plan.choices))
        record.admitted = record.elapsed()
        if plan.job.prompt_logprobs is not None:
            self.buffer.put_prompt_logprobs([TokenLogprob(plan.job.prompt_ids[0], None)])
        for choice in plan.choices:
            self.buffer.put_echo(plan.echo, choice.job.choice)
            ticket = admission.enter(plan.priority, record.deadline)
            task = asyncio.create_task(self._run(choice, ticket))
            # A `finally` in the task would never run if that were cancelled before its start.
            task.add_done_callback(self._leave)
            self._tickets[task] = ticket
        engine.generations.add(self)
        engine.telemetry.admitted(admission.running, admission.waiting)

    @property
    def queue_position(self) -> int:
        return min(map(self.engine.admission.position, self._tickets.values()), default=0)

    def fail(self, error: CallError) -> None:
        """Fail the whole call, unless each choice has already ended."""
        if sum(task.cancel() for task in self._tickets):
            self.buffer.fail(error)

    def cancel(self) -> None:
        """It must not await, since gRPC never resumes a handler once one of its writes failed."""
        for task in self._tickets:
            task.cancel()
        self.buffer.discard()

    @abstractmethod
    def _deltas(self, choice: Choice[AnswerT], step: StepT) -> Iterator[Delta]:
        """Postprocess a step lazily, so that no token is fed after the ending."""

    def _leave(self, task: asyncio.Task[None]) -> None:
        engine = self.engine
        engine.admission.leave(self._tickets.pop(task))
        engine.telemetry.load_changed(engine.admission.running, engine.admission.waiting)
        if not self._tickets:
            engine.generations.remove(self)

    async def _run(self, choice: Choice[AnswerT], ticket: Ticket) -> None:
        record = self._record
        try:
            await ticket.turn
            record.started = record.started or record.elapsed()
            await self._read_backend(choice)
        except CallError as error:
            self.fail(error)
        except ConstraintFailed as error:
            self.fail(grammar.refusal(self._constraint_field, error))
        except Unsupported as error:
            self.fail(self.engine.model.unsupported(error.field, str(error)))
        except EngineDead as error:
            self.fail(CallError(Reason.ENGINE_DEAD, "the engine has died"))
            self.engine.on_death(error)
        except Exception as error:
            log_failure(f"request {record.request_id!a}", error)
            self.fail(CallError(Reason.JOB_FAILED, "generation failed; see the server's log"))

    async def _read_backend(self, choice: Choice[AnswerT]) -> None:
        record, telemetry = self._record, self.engine.telemetry
        async with aclosing(self.engine.backend.generate(choice.job)) as steps:
            async for step in steps:
                for delta in self._deltas(choice, step):
                    record.last_token = record.elapsed()
                    if record.first_token is None:
                        record.first_token = record.last_token
                        telemetry.first_token(record)
                    record.completion_tokens += delta.token_count
                    telemetry.totals.output_tokens += delta.token_count
                    verdict = choice.check.feed(delta)
                    violation = await asyncio.wrap_future(verdict) if verdict else None
                    if choice.hooks.see_output:
                        last = delta.ending is not None
                        delta.text = await choice.hooks.on_output(delta.text, last=last)
                    if violation:  # The caller gets the whole text, and an error for its ending.
                        self._put(replace(delta, ending=None))
                        raise violated(violation, delta.choice)
                    self._put(delta)
                    if delta.ending:
                        return
        raise JobFailed("the backend stopped before the answer had ended")

    def _put(self, delta: Delta) -> None:
        if delta.ending:
            self._record.finish_reasons.append(delta.ending.reason.name)
        self.buffer.put(delta)


class TokenGeneration(Generation[Step, Answer]):
    def _deltas(self, choice: Choice[Answer], step: Step) -> Iterator[Delta]:
        self.prefilled_tokens = self._record.prompt_tokens if step.token_ids else step.prefilled
        if not choice.job.choice:  # The prompt counts once, and the others share it with this one.
            self._record.cached_tokens = step.cached_tokens
        if step.prompt_scores:
            self.buffer.put_prompt_logprobs(step.prompt_scores)
        # A hook sees one token's text at a time, as it does when a stream is resumed.
        most = 1 if choice.hooks.see_output else _MOST_TOKENS_IN_A_DELTA
        for start in range(0, len(step.token_ids), most):
            delta = choice.answer.feed_all(step.token_ids[start : start + most])
            delta.choice = choice.job.choice
            delta.logprobs = step.scores[start : start + len(delta.token_ids)]
            yield delta


class TextGeneration(Generation[TextStep, TextAnswer]):
    def _deltas(self, choice: Choice[TextAnswer], step: TextStep) -> Iterator[Delta]:
        self._record.prompt_tokens = step.prompt_tokens or self._record.prompt_tokens
        yield choice.answer.feed(step)
