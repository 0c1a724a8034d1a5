"""Run a job that may lose its slot to another tenant, and go on with it as a resumed one."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing
from dataclasses import replace

from tokenwire_backends import Backend, Job, Step, TokenLogprob
from tokenwire_server.service.admission import QUANTUM_TOKENS, Admission, Ticket

# A job generates at least one token for this many that it had to compute to start.
_PREFILL_PER_SLICE_TOKEN = 4


class JobRun:
    """A job's steps, as if it had never lost its slot. Its tenant is charged as they come.

    The reader must stop at the answer's last token, since there is nothing to resume after it.
    """

    def __init__(
        self, job: Job, ticket: Ticket, admission: Admission, *, preemptible: bool
    ) -> None:
        self._job, self._ticket, self._admission = job, ticket, admission
        self._preemptible, self._preempted = preemptible, False
        # The engine's own constraint runs ahead of the tokens that have been read.
        self._constraint = job.constraint and job.constraint.copy()
        self._answer: list[int] = []
        self._cached_tokens: int | None = None
        self._charged_input = 0
        self._waiting_task: asyncio.Task[object] | None = None

    async def steps(
        self, backend: Backend, requeue: Callable[[Ticket], Awaitable[None]], max_step_tokens: int
    ) -> AsyncGenerator[Step, None]:
        """`requeue` gives up the slot and waits for another."""
        job, ticket, task = self._job, self._ticket, asyncio.current_task()
        assert task
        while True:
            # These go out with the first token, since a prefill that starts again repeats them.
            prompt_scores: list[TokenLogprob] | None = []
            ticket.preempt = self._preempt if self._preemptible else None
            async with aclosing(backend.generate(job)) as steps:
                while not self._preempted:
                    self._waiting_task = task
                    try:
                        step = await anext(steps)
                    except StopAsyncIteration:
                        return
                    except asyncio.CancelledError:
                        if not self._preempted or task.uncancel():
                            raise
                        break
                    finally:
                        self._waiting_task = None
                    if prompt_scores is not None:
                        prompt_scores += step.prompt_scores
                        self._note_prefill(job, step)
                        step.prompt_scores = prompt_scores if step.token_ids else ()
                        prompt_scores = None if step.token_ids else prompt_scores
                    step.cached_tokens = self._cached_tokens or 0
                    for part in self._parts(step, max_step_tokens):
                        yield part
            # What the job has itself put into the cache must not count as found there.
            self._preempted, self._cached_tokens = False, self._cached_tokens or 0
            await requeue(ticket)
            job = self._rest()

    def _preempt(self) -> None:
        """Only the wait for the engine is interrupted, so no token is ever half delivered."""
        self._preempted = True
        if self._waiting_task:
            self._waiting_task.cancel()

    def _note_prefill(self, job: Job, step: Step) -> None:
        """Charge each token of the input once. Computing it again is not the tenant's doing."""
        if self._cached_tokens is None:
            self._cached_tokens = self._charged_input = step.cached_tokens
        whole = len(self._job.prompt_ids) + len(self._job.resumed_ids)
        computed = max(whole if step.token_ids else step.prefilled, self._charged_input)
        self._admission.charge(self._ticket, computed - self._charged_input)
        self._charged_input = computed
        prefill = len(job.prompt_ids) + len(job.resumed_ids) - step.cached_tokens
        self._ticket.time_slice = max(prefill // _PREFILL_PER_SLICE_TOKEN, QUANTUM_TOKENS)

    def _parts(self, step: Step, most: int) -> Iterator[Step]:
        """Cut a step into small ones. Those after a preemption are left to be generated again."""
        if not (step.token_ids or self._answer):
            yield step
        for start in range(0, len(step.token_ids), most):
            if self._preempted:
                return
            part = step if len(step.token_ids) <= most else _part(step, start, start + most)
            self._answer += part.token_ids
            self._ticket.tokens += len(part.token_ids)
            self._admission.charge(self._ticket, len(part.token_ids))
            yield part

    def _rest(self) -> Job:
        job, answer = self._job, self._answer
        if constraint := self._constraint and self._constraint.copy():
            constraint.extend(answer)
        return replace(
            job,
            resumed_ids=(*job.resumed_ids, *answer),
            constraint=constraint,
            prompt_logprobs=None if answer else job.prompt_logprobs,
        )


def _part(step: Step, start: int, end: int) -> Step:
    prompt_scores = () if start else step.prompt_scores
    tokens, scores = step.token_ids[start:end], step.scores[start:end]
    return Step(tokens, step.prefilled, step.cached_tokens, scores, prompt_scores)
