"""A job's state inside the batch loop, as plain data."""

from array import array
from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from functools import partial
from typing import Self, TypeAlias

from tokenwire_backends.interface import Job, Score, Step

# The adapter and the cache salt. Sequences share KV and draft tokens only within one partition.
Partition: TypeAlias = tuple[str, str]
# Each step copies every table for the kernels, which for an array is one `memcpy`.
BlockTable: TypeAlias = "array[int]"


@dataclass(eq=False, slots=True)
class Sequence:
    """The engine thread owns it. The KV cache holds the first `computed` of `ids`."""

    job: Job
    partition: Partition
    ids: list[int]  # Placeholders for a soft prompt, then the prompt, then the answer so far.
    answer_start: int
    reported: int  # How many of `ids` the caller knows.
    # The first position whose logits are still needed: the last, unless the prompt is scored.
    logits_from: int
    computed: int = 0
    most_computed: int = 0  # Above `computed` after a preemption.
    cached_tokens: int | None = None  # Known once it has first run.
    slot: int = -1
    block_table: BlockTable = field(default_factory=partial(array, "i"))
    decoding: bool = False  # The cache holds all but what the last step gave it.
    finished: bool = False
    suspect: bool = False  # It was in a batch that failed, and has yet to run well alone.

    @classmethod
    def of(cls, job: Job) -> Self:
        ids = [*[0] * job.soft_tokens, *job.prompt_ids, *job.resumed_ids]
        return cls(
            job=job,
            partition=(job.adapter, job.cache_salt),
            ids=ids,
            answer_start=job.soft_tokens + len(job.prompt_ids),
            reported=len(ids),
            logits_from=len(ids) - 1 if job.prompt_logprobs is None else job.soft_tokens,
        )

    @property
    def generated(self) -> int:
        return len(self.ids) - self.answer_start

    @property
    def pending(self) -> int:
        """How many tokens must be computed before the next can be sampled."""
        return len(self.ids) - self.computed

    @property
    def prefilled(self) -> int:
        """How much of the caller's prompt has been computed."""
        return max(0, min(self.computed, self.answer_start) - self.job.soft_tokens)

    def would_finish(self, token: int) -> bool:
        job = self.job
        return token in job.ending_ids or len(self.ids) + 1 >= self.answer_start + job.max_tokens

    def append(self, token: int) -> None:
        self.finished = self.would_finish(token)
        self.ids.append(token)
        self.logits_from += 1

    def report(self, logprobs: Items[Score], prompt_logprobs: Items[Score] = ()) -> Step:
        """Return the tokens that the caller does not know yet."""
        tokens, self.reported = self.ids[self.reported :], len(self.ids)
        return Step(tokens, 0, self.cached_tokens or 0, logprobs, prompt_logprobs)
