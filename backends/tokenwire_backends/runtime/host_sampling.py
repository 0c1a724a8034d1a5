"""A `Runner` for an engine that gives only logits: the tokens are sampled on the host."""

from abc import ABC, abstractmethod
from collections.abc import Sequence as Items

from tokenwire_backends.errors import JobFailed, job_failure
from tokenwire_backends.loading.watch import WatchedFiles
from tokenwire_backends.runtime.logprobs import token_logprob
from tokenwire_backends.runtime.runner import KvStore, Sampled, Scheduled, Segment
from tokenwire_backends.runtime.sampler import Logits, Sampler
from tokenwire_backends.runtime.sequence import Sequence
from tokenwire_backends.runtime.sizing import Sizes
from tokenwire_backends.runtime.verification import verify


class LogitsModel(KvStore, ABC):
    """A model with its KV memory."""

    sizes: Sizes
    # If this is not 0, `hidden` has the last hidden state for each row of the latest logits.
    hidden_size = 0
    hidden: Logits

    @abstractmethod
    def forward(self, segments: Items[Segment]) -> Logits:
        """Run one forward pass, and return the rows that the segments ask for, in order.

        The caller may overwrite the rows. They are valid until the next call.
        """

    def batch_key(self, adapter: str) -> str:
        return ""

    def close(self) -> None:
        """Free the model and its cache."""


class HostSamplingRunner:
    def __init__(self, model: LogitsModel, mapped: WatchedFiles | None = None) -> None:
        """`mapped` has the files that the model still reads its weights from."""
        self.mapped = [mapped] if mapped else []
        self.model = self.kv_store = model
        self.sizes, self.batch_key, self.close = model.sizes, model.batch_key, model.close
        self._samplers: dict[Sequence, SequenceSampler] = {}

    def run(self, batch: Items[Scheduled]) -> list[Sampled | JobFailed]:
        self._check_files()  # Reading a file that has been cut short would kill the process.
        logits = self.model.forward([scheduled.segment for scheduled in batch])
        self._check_files()
        results: list[Sampled | JobFailed] = []
        end = 0
        for scheduled in batch:
            sequence = scheduled.sequence
            start, end = end, end + scheduled.segment.logit_rows
            if sequence not in self._samplers:
                self._samplers[sequence] = SequenceSampler(sequence)
            try:
                results.append(self._samplers[sequence].sample(logits[start:end], scheduled.draft))
            except Exception as error:
                results.append(job_failure(error))
        return results

    def forget(self, sequence: Sequence) -> None:
        self._samplers.pop(sequence, None)

    def _check_files(self) -> None:
        for files in self.mapped:
            files.check()


class SequenceSampler:
    """A sampler that turns one sequence's rows of logits into tokens and logprobs."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._sampler: Sampler | None = None

    def sample(self, rows: Logits, draft: Items[int] = ()) -> Sampled:
        """Sample from `rows`, which start at the position `logits_from`, and verify `draft`."""
        return verify(self._sequence, draft, rows, self._next_token, token_logprob)

    def _next_token(self, logits: Logits) -> int:
        sequence, job = self._sequence, self._sequence.job
        sampler = self._sampler = self._sampler or Sampler(job, logits.size)
        sampler.catch_up(sequence.ids, sequence.answer_start)
        token = job.constraint.forced() if job.constraint else None
        if token is None:
            # The sampler overwrites its row, and logprobs need the raw logits.
            token = sampler.choose(logits if job.logprobs is None else logits.copy())
        sampler.count(token)
        return token
