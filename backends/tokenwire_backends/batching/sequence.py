"""A job's state inside the batch loop."""

from tokenwire_backends.batching.runner import Logits
from tokenwire_backends.batching.sampler import Sampler
from tokenwire_backends.batching.scores import log_softmax, score
from tokenwire_backends.interface import Job, Step


class Sequence:
    """Owned by the engine thread. The first `computed` of `ids` are in the runner's `slot`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.ids = [*[0] * job.soft_tokens, *job.prompt_ids, *job.resumed_ids]
        self.generated = len(job.resumed_ids)
        self.slot = -1
        self.computed = 0
        # The first position whose logits are still needed: the last, unless the prompt is scored.
        self.first_row = len(self.ids) - 1 if job.prompt_logprobs is None else job.soft_tokens
        self.finished = False
        self.suspect = False  # It was in a batch that failed, and has yet to run well alone.
        self._sampler: Sampler | None = None

    @property
    def pending(self) -> int:
        """Tokens to compute before the next can be sampled: 1 while decoding."""
        return len(self.ids) - self.computed

    @property
    def prefilled(self) -> int:
        """How much of the caller's prompt has been computed."""
        return max(0, min(self.computed - self.job.soft_tokens, len(self.job.prompt_ids)))

    def advance(self, count: int, rows: Logits) -> Step:
        """Take in a forward pass over `count` more tokens, with their logits from `first_row`."""
        self.computed += count
        prompt_scores = []
        for row in rows[: len(self.ids) - 1 - self.first_row]:
            self.first_row += 1
            token = self.ids[self.first_row]
            prompt_scores.append(score(log_softmax(row), token, self.job.prompt_logprobs or 0))
        step = Step(prefilled=self.prefilled) if self.pending else self.extend(rows[-1])
        step.prompt_scores = prompt_scores
        return step

    def extend(self, logits: Logits) -> Step:
        """Sample the next token and append it."""
        # Made late, so that a waiting job holds no arrays the size of the vocabulary.
        self._sampler = self._sampler or Sampler(self.job, logits.size)
        logprobs = None if self.job.logprobs is None else log_softmax(logits)
        token = self._sampler.sample(logits)
        self.ids.append(token)
        self.first_row += 1
        self.suspect = False
        self.generated += 1
        self.finished = token in self.job.ending_ids or self.generated >= self.job.max_tokens
        if logprobs is None:
            return Step((token,))
        return Step((token,), scores=(score(logprobs, token, self.job.logprobs or 0),))
