"""A job's state inside the batch loop."""

from tokenwire_backends.batching.runner import Logits
from tokenwire_backends.batching.sampler import Sampler
from tokenwire_backends.interface import Job


class Sequence:
    """Owned by the engine thread. The first `computed` of `ids` are in the runner's `slot`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.ids = [*[0] * job.soft_tokens, *job.prompt_ids, *job.resumed_ids]
        self.generated = len(job.resumed_ids)
        self.slot = -1
        self.computed = 0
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

    def extend(self, logits: Logits) -> int:
        """Sample the next token and append it."""
        # Made late, so that a waiting job holds no arrays the size of the vocabulary.
        self._sampler = self._sampler or Sampler(self.job, logits.size)
        token = self._sampler.sample(logits)
        self.ids.append(token)
        self.suspect = False
        self.generated += 1
        self.finished = token in self.job.ending_ids or self.generated >= self.job.max_tokens
        return token
