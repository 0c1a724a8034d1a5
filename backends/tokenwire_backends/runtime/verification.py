"""Turn one sequence's rows of logits into a step's result, wherever they are sampled.

The rows start at the position `logits_from`. The first ones score tokens of the prompt, and the
rest are sampled: one for the next token, and one after each draft token.
"""

from collections.abc import Callable, Collection, Iterator
from collections.abc import Sequence as Items
from typing import TypeVar

from tokenwire_backends.constraint import Constraint
from tokenwire_backends.interface import Job, TokenLogprob
from tokenwire_backends.runtime.runner import Sampled
from tokenwire_backends.runtime.sequence import Sequence

Row = TypeVar("Row")


def verify(
    sequence: Sequence,
    draft: Items[int],
    rows: Collection[Row],
    sample: Callable[[Row], int],
    logprob: Callable[[Row, int, int], TokenLogprob],
    looked_ahead: bool = False,
) -> Sampled:
    """Take tokens up to the first that differs from `draft`, and advance the job's constraint.

    `sample(row)` and `logprob(row, token, alternatives)` are called only for rows that are reached.
    Set `looked_ahead` if `look_ahead` has chosen the rows, so that no mask is waited for twice.
    """
    job, result, remaining = sequence.job, Sampled(), iter(rows)
    for token in scored_ids(sequence, len(rows)):
        result.prompt_logprobs.append(logprob(next(remaining), token, job.prompt_logprobs or 0))
    for index, row in enumerate(remaining):
        result.token_ids.append(token := sample(row))
        if job.logprobs is not None:
            result.logprobs.append(logprob(row, token, job.logprobs))
        if job.constraint:
            job.constraint.extend([token])
        matches = index < len(draft) and token == draft[index]
        if not (matches and (looked_ahead or _can_sample_after(token, job, job.constraint))):
            break
    return result


def scored_ids(sequence: Sequence, row_count: int) -> list[int]:
    """Return the tokens of the prompt that the first rows score."""
    return sequence.ids[sequence.logits_from + 1 : sequence.logits_from + 1 + row_count]


def look_ahead(job: Job, draft: Items[int]) -> Iterator[Constraint | None]:
    """Yield the constraint at each sampled row that `verify` can reach, if the draft matches."""
    constraint = job.constraint.copy() if job.constraint and draft else job.constraint
    yield constraint
    for token in draft:
        if constraint:
            if not constraint.allows(token):
                return
            constraint.extend([token])
        if not _can_sample_after(token, job, constraint):
            return
        yield constraint


def _can_sample_after(token: int, job: Job, constraint: Constraint | None) -> bool:
    return token not in job.ending_ids and (not constraint or constraint.is_ready_for_draft())
