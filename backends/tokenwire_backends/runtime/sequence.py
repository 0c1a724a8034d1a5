"""A job's state inside the batch loop."""

from collections.abc import Sequence as Tokens
from functools import cached_property

from tokenwire_backends.runtime.drafter import Drafter
from tokenwire_backends.runtime.runner import Logits
from tokenwire_backends.runtime.sampler import Sampler
from tokenwire_backends.runtime.scores import log_softmax, score
from tokenwire_backends.interface import Job, Score, Step

# So that a long fixed text does not hold up the other sequences.
_LONGEST_JUMP = 32


class Sequence:
    """Owned by the engine thread. The first `computed` of `ids` are in the runner's `slot`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.partition = (job.adapter, job.cache_salt)
        self.ids = [*[0] * job.soft_tokens, *job.prompt_ids, *job.resumed_ids]
        self.slot = -1
        self.computed = 0
        # The first position whose logits are still needed: the last, unless the prompt is scored.
        self.first_row = len(self.ids) - 1 if job.prompt_logprobs is None else job.soft_tokens
        self.decoding = False  # Its slot holds all but what the last step gave it.
        self.finished = False
        self.suspect = False  # It was in a batch that failed, and has yet to run well alone.
        self.cached_tokens: int | None = None  # Known once it has first run.
        self.furthest = 0  # The most that it has had in a slot.
        self._answer_start = job.soft_tokens + len(job.prompt_ids)
        self._reported = len(self.ids)
        self._scores: list[Score] = []
        self._sampler: Sampler | None = None

    @property
    def generated(self) -> int:
        return len(self.ids) - self._answer_start

    @property
    def pending(self) -> int:
        """Tokens to compute before the next can be sampled."""
        return len(self.ids) - self.computed

    @property
    def prefilled(self) -> int:
        """How much of the caller's prompt has been computed."""
        return max(0, min(self.computed, self._answer_start) - self.job.soft_tokens)

    @cached_property
    def drafter(self) -> Drafter:
        return Drafter(self.ids)

    def advance(self, count: int, rows: Logits, draft: Tokens[int] = ()) -> Step:
        """Take in a pass over `count` pending tokens and a `draft`: logits from `first_row`."""
        self.computed += count
        prompt_scores = []
        for row in rows[: len(self.ids) - 1 - self.first_row]:
            self.first_row += 1
            token = self.ids[self.first_row]
            prompt_scores.append(score(log_softmax(row), token, self.job.prompt_logprobs or 0))
        if self.pending:
            return Step((), self.prefilled, self.cached_tokens or 0, (), prompt_scores)
        rows = rows[len(prompt_scores) :]
        self.sample(rows[0])
        # A row is of use only if each guess before it was the token that was sampled.
        for guess, row in zip(draft, rows[1:], strict=True):
            if self.finished or guess != self.ids[-1]:
                break
            self.computed += 1
            self.sample(row)
        self.jump()
        return self.report(prompt_scores)

    def sample(self, logits: Logits) -> None:
        job = self.job
        # Made late, so that a waiting job holds no arrays the size of the vocabulary.
        if not self._sampler:
            self._sampler = Sampler(job, logits.size, self.ids[self._answer_start :])
        logprobs = None if job.logprobs is None else log_softmax(logits)
        if not job.constraint or (token := job.constraint.forced()) is None:
            token = self._sampler.choose(logits)
        if logprobs is not None:
            self._scores.append(score(logprobs, token, job.logprobs or 0))
        self.decoding, self.suspect = True, False
        self._append(token)

    def jump(self) -> None:
        """Append the tokens that the constraint forces. They need no logits, unless for scores."""
        job = self.job
        if not job.constraint or job.logprobs is not None or self.first_row < len(self.ids) - 1:
            return
        for _ in range(_LONGEST_JUMP):
            if self.finished or (token := job.constraint.forced()) is None:
                return
            # Only a step can report the end, and so far this sequence has had none.
            if not self.decoding and self._ends_with(token):
                return
            self._append(token)

    def report(self, prompt_scores: Tokens[Score] = ()) -> Step:
        """What it has gained since the last report."""
        tokens, self._reported = self.ids[self._reported :], len(self.ids)
        scores, self._scores = self._scores, []
        return Step(tokens, 0, self.cached_tokens or 0, scores, prompt_scores)

    def _append(self, token: int) -> None:
        if self.job.constraint:
            self.job.constraint.accept(token)
        if self._sampler:
            self._sampler.count(token)
        self.finished = self._ends_with(token)
        self.ids.append(token)
        self.first_row += 1

    def _ends_with(self, token: int) -> bool:
        return token in self.job.ending_ids or self.generated + 1 >= self.job.max_tokens
