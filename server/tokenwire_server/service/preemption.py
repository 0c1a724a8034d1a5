"""Run a job that may lose its slot to another tenant, and go on with it as a resumed one."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace

from tokenwire_backends import Backend, Job, Step, TokenLogprob
from tokenwire_server.service.admission import QUANTUM_TOKENS, Ticket

# A job generates at least one token for this many that it had to compute to start.
_PREFILL_PER_SLICE_TOKEN = 4


async def preemptible_steps(
    backend: Backend, job: Job, ticket: Ticket, requeue: Callable[[Ticket], Awaitable[None]]
) -> AsyncGenerator[Step, None]:
    """Yield the steps of a job as if it had never lost its slot. `requeue` waits for another.

    The reader must stop at the answer's last token, since there is nothing to resume after it.
    """
    # The engine's copy of the constraint runs ahead of the tokens that we have read.
    constraint = job.constraint and job.constraint.copy()
    resumed_ids, answer, cached_tokens = job.resumed_ids, list[int](), None
    task, preempted = asyncio.current_task(), False
    assert task

    def preempt() -> None:
        nonlocal preempted
        preempted = True
        task.cancel()

    while True:
        # These go out with the first token, since a prefill that starts again repeats them.
        prompt_scores, prefilling = list[TokenLogprob](), True
        async with aclosing(backend.generate(job)) as steps:
            while True:
                # Only the wait for the engine is interrupted, so no token is ever half delivered.
                ticket.preempt = preempt
                try:
                    step = await anext(steps)
                except StopAsyncIteration:
                    return
                except asyncio.CancelledError:
                    if not preempted or task.uncancel():
                        raise
                    break
                finally:
                    ticket.preempt = None
                if prefilling:
                    prefilling = not step.token_ids
                    prefill = len(job.prompt_ids) + len(job.resumed_ids) - step.cached_tokens
                    ticket.time_slice = max(prefill // _PREFILL_PER_SLICE_TOKEN, QUANTUM_TOKENS)
                    prompt_scores += step.prompt_scores
                    step.prompt_scores = prompt_scores if step.token_ids else ()
                if cached_tokens is None:
                    cached_tokens = step.cached_tokens
                step.cached_tokens = cached_tokens
                if step.token_ids or not answer:
                    answer += step.token_ids
                    ticket.tokens += len(step.token_ids)
                    yield step
        # What the job has itself put into the cache must not count as found there.
        preempted, cached_tokens = False, cached_tokens or 0
        await requeue(ticket)
        job = replace(
            job,
            resumed_ids=(*resumed_ids, *answer),
            constraint=constraint and constraint.copy(),
            prompt_logprobs=None if answer else job.prompt_logprobs,
        )
        if job.constraint:
            job.constraint.extend(answer)
