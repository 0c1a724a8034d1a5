"""Generate with LongRoPE, whose frequencies depend on the length of the whole sequence.

Once a sequence outgrows the short window, all its tokens take the long frequencies, so the KV that
it has is of no use. The job then goes on as a resumed one, in another part of the prefix cache.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from tokenwire_backends.interface import Job, Step


async def generate_with_long_rope(
    generate: Callable[[Job], AsyncGenerator[Step, None]], job: Job, short_window: int
) -> AsyncGenerator[Step, None]:
    """Yield the job's tokens. Positions from `short_window` on must select the long frequencies."""
    answer, cached_tokens = list(job.resumed_ids), None
    # The last token of the short part is sampled from a full window.
    short_tokens = min(short_window + 1 - job.soft_tokens - len(job.prompt_ids), job.max_tokens)
    if len(answer) < short_tokens:
        short = replace(job, max_tokens=short_tokens, cache_salt=f"short {job.cache_salt}")
        async with aclosing(generate(short)) as steps:
            async for step in steps:
                answer += step.token_ids
                cached_tokens = step.cached_tokens
                yield step
        if len(answer) == job.max_tokens or answer[-1] in job.ending_ids:
            return
        job = replace(job, resumed_ids=tuple(answer), prompt_logprobs=None)
    long = replace(job, first_position=short_window, cache_salt=f"long {job.cache_salt}")
    async with aclosing(generate(long)) as steps:
        async for step in steps:
            if cached_tokens is None:
                yield step
            elif step.token_ids:  # The caller has already been told of the prompt's prefill.
                yield replace(step, cached_tokens=cached_tokens)
