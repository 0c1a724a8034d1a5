"""A call's answer on its way from the queue, through the backend, to the output buffer."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

from tokenwire_backends import Job, JobFailed, Step, TextStep, TokenLogprob
from tokenwire_backends.errors import ConstraintFailed
from tokenwire_server.constraints.check import violated
from tokenwire_server.core.errors import CallError
from tokenwire_server.core.types import Delta
from tokenwire_server.postprocess.answer import Answer, TextAnswer
from tokenwire_server.postprocess.buffer import OutputBuffer
from tokenwire_server.preprocess import grammar
from tokenwire_server.preprocess.pipeline import AnswerT, Choice, Plan
from tokenwire_server.service.admission import Call, Ticket
from tokenwire_server.service.engine_call import Engine, EngineCall
from tokenwire_server.telemetry.record import Record

StepT = TypeVar("StepT", Step, TextStep)

# A delta is never split between messages, so with its logprobs it must be far below their limit.
_MOST_TOKENS_IN_A_DELTA = 64


class Generation(EngineCall, Generic[StepT, AnswerT]):
    """Each choice runs in a task of its own, apart from the reader. However slow that reader is,
    the engine goes on, and a stop sequence frees the slot at once."""

    def __init__(self, engine: Engine, call: Call, plan: Plan, record: Record) -> None:
        super().__init__(engine, call, record)
        self.buffer = OutputBuffer(plan.min_chunk_tokens, len(plan.choices))
        self.prefilled_tokens, self._constraint_field = 0, plan.constraint_field
        self._preemptible = plan.preemptible
        if plan.ending:
            self._put(Delta([], "", plan.ending))
            return
        if plan.job.prompt_logprobs is not None:
            self.buffer.put_prompt_logprobs([TokenLogprob(plan.job.prompt_ids[0], None)])
        for choice in plan.choices:
            self._start(partial(self._generate, choice))
            self.buffer.put_echo(plan.echo, choice.job.choice)

    def cancel(self) -> None:
        super().cancel()
        self.buffer.discard()

    def _failed(self, error: CallError) -> None:
        self.buffer.fail(error)

    @abstractmethod
    def _steps(self, choice: Choice[AnswerT], ticket: Ticket) -> AsyncGenerator[StepT, None]:
        """Run a choice's job, and charge its tenant's share for the work."""

    @abstractmethod
    def _delta(self, choice: Choice[AnswerT], step: StepT) -> Delta | None:
        """Postprocess a step."""

    async def _generate(self, choice: Choice[AnswerT], ticket: Ticket) -> None:
        try:
            await self._read_backend(choice, ticket)
        except ConstraintFailed as error:
            raise grammar.refusal(self._constraint_field, error) from None

    async def _read_backend(self, choice: Choice[AnswerT], ticket: Ticket) -> None:
        async with aclosing(self._steps(choice, ticket)) as steps:
            async for step in steps:
                if not (delta := self._delta(choice, step)):
                    continue
                self._count(delta.token_count, choice.job)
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

    def _count(self, tokens: int, job: Job) -> None:
        record, telemetry = self._record, self.engine.telemetry
        record.last_token = record.elapsed()
        record.completion_tokens += tokens
        telemetry.generated(record, tokens)
        if record.first_token is None:
            record.first_token = record.last_token
            telemetry.first_token(record)
            # These count as output, so that no answer is too long for its tenant to resume.
            tokens += len(job.resumed_ids)
        self.engine.rate_limits.spend(record.tenant, tokens)

    def _put(self, delta: Delta) -> None:
        if delta.ending:
            self._record.finish_reasons.append(delta.ending.reason.name)
        self.buffer.put(delta)


class TokenGeneration(Generation[Step, Answer]):
    def _steps(self, choice: Choice[Answer], ticket: Ticket) -> AsyncGenerator[Step, None]:
        # A hook sees one token's text at a time, as it does when a stream is resumed.
        most = 1 if choice.hooks.see_output else _MOST_TOKENS_IN_A_DELTA
        return self._token_steps(choice.job, ticket, most, preemptible=self._preemptible)

    def _delta(self, choice: Choice[Answer], step: Step) -> Delta | None:
        self.prefilled_tokens = self._record.prompt_tokens if step.token_ids else step.prefilled
        if not choice.job.choice:  # The prompt counts once, and the others share it with this one.
            self._record.cached_tokens = step.cached_tokens
        if not step.token_ids:
            return None
        if step.prompt_scores:
            self.buffer.put_prompt_logprobs(step.prompt_scores)
        delta = choice.answer.feed_all(step.token_ids)
        delta.choice, delta.logprobs = choice.job.choice, step.scores[: len(delta.token_ids)]
        return delta


class TextGeneration(Generation[TextStep, TextAnswer]):
    async def _steps(
        self, choice: Choice[TextAnswer], ticket: Ticket
    ) -> AsyncGenerator[TextStep, None]:
        record, charged = self._record, 0
        async with aclosing(self.engine.backend.generate(choice.job)) as steps:
            async for step in steps:
                record.prompt_tokens = step.prompt_tokens or record.prompt_tokens
                computed = record.prompt_tokens + step.answer_tokens
                self.engine.admission.charge(ticket, computed - charged)
                charged = computed
                yield step

    def _delta(self, choice: Choice[TextAnswer], step: TextStep) -> Delta:
        return choice.answer.feed(step)
