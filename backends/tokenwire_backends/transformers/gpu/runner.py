"""A `Runner` that samples where the logits are, so that only ids and logprobs come back."""

import math
from array import array
from collections.abc import Iterator
from collections.abc import Sequence as Items
from itertools import islice

import torch

from tokenwire_backends.errors import JobFailed, job_failure
from tokenwire_backends.interface import TokenLogprob
from tokenwire_backends.runtime.runner import Sampled, Scheduled
from tokenwire_backends.runtime.sequence import Sequence
from tokenwire_backends.runtime.verification import look_ahead, scored_ids, verify
from tokenwire_backends.transformers.device import fatal_device_errors
from tokenwire_backends.transformers.gpu.cuda import upload
from tokenwire_backends.transformers.gpu.logprobs import DeviceLogprobs
from tokenwire_backends.transformers.gpu.sampler import NO_TOKEN, Row, sample
from tokenwire_backends.transformers.model import TorchModel

_NOT_FINITE = "the model gave a logit that is not finite"


class DeviceSamplingRunner:
    """A runner that samples all draft positions at once, each as if the earlier ones matched."""

    def __init__(self, model: TorchModel) -> None:
        self.model = self.kv_store = model
        self.sizes, self.batch_key, self.close = model.sizes, model.batch_key, model.close
        # A sequence with a penalty maps to its prompt's distinct ids and its answer's ids.
        self._histories: dict[Sequence, tuple[array[int], array[int]]] = {}

    @torch.inference_mode()
    def run(self, batch: Items[Scheduled]) -> list[Sampled | JobFailed]:
        with fatal_device_errors():
            logits = self.model.logits([scheduled.segment for scheduled in batch])
            return self.sample(logits.contiguous(), batch)

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)

    def sample(self, logits: torch.Tensor, batch: Items[Scheduled]) -> list[Sampled | JobFailed]:
        step = _Step()
        plans = [step.add(each, self._rows(each.sequence, each.draft)) for each in batch]
        step.compute(logits)
        return list(map(step.verify, batch, plans))

    def _rows(self, sequence: Sequence, draft: Items[int]) -> Iterator[Row]:
        """Yield a row for the next token, and one after each draft token that can be accepted."""
        job = sequence.job
        reach = min(sequence.generated, job.bans.reach)
        recent = sequence.ids[len(sequence.ids) - reach :]
        for length, constraint in enumerate(look_ahead(job, draft)):
            forced = constraint.forced() if constraint else None
            allowed = constraint.allowed_bits() if constraint and forced is None else b""
            seen_ids, answer_ids = self._penalized_ids(sequence, draft[:length])
            banned = job.bans.after(job.prompt_ids, [*recent, *draft[:length]])
            position = sequence.generated + length
            yield Row(job, position, seen_ids, answer_ids, allowed, forced, banned)

    def _penalized_ids(
        self, sequence: Sequence, draft: Items[int]
    ) -> tuple[Items[int], Items[int]]:
        sampling = sequence.job.sampling
        repetition = sampling.repetition_penalty != 1
        additive = sampling.frequency_penalty or sampling.presence_penalty
        if not (repetition or additive):
            return (), ()
        if sequence not in self._histories:
            self._histories[sequence] = array("q", set(sequence.job.prompt_ids)), array("q")
        prompt, answer = self._histories[sequence]
        answer.extend(sequence.ids[sequence.answer_start + len(answer) :])
        drafted = answer + array("q", draft)
        return prompt + drafted if repetition else (), drafted if additive else ()


class _Step:
    """A batch's tokens and logprobs, by row of its logits."""

    def __init__(self) -> None:
        self._row_count = 0
        self._known: dict[int, int] = {}
        self._sampled: dict[int, Row] = {}
        self._errors: dict[int, Exception] = {}
        self._alternatives: dict[int, int] = {}  # These rows need logprobs.

    def add(self, scheduled: Scheduled, sampled: Iterator[Row]) -> range:
        """Plan a sequence's rows, and return those that verification can reach."""
        job, count = scheduled.sequence.job, scheduled.segment.logit_rows
        start = end = self._row_count
        self._row_count += count
        for token in scored_ids(scheduled.sequence, count):
            self._known[end], self._alternatives[end] = token, job.prompt_logprobs or 0
            end += 1
        try:
            for row in islice(sampled, self._row_count - end):
                self._sampled[end] = row
                if job.logprobs is not None:
                    self._alternatives[end] = job.logprobs
                end += 1
        except Exception as error:  # It fails the job only if the answer gets that far.
            self._errors[end] = error
            end += 1
        return range(start, end)

    def compute(self, logits: torch.Tensor) -> None:
        rows, scored, device = self._sampled, list(self._alternatives), logits.device
        if not (rows or scored):
            return
        if scored:
            scored_index = upload(scored, device)
            logprobs = DeviceLogprobs(logits[scored_index], max(self._alternatives.values()))
        if len(rows) == len(logits):
            tokens = sample(logits, list(rows.values()))
        else:
            tokens = upload([self._known.get(row, NO_TOKEN) for row in range(len(logits))], device)
            if rows:
                index = upload(list(rows), device)
                tokens[index] = sample(logits[index], list(rows.values()))
        entries = logprobs.download(tokens[scored_index]) if scored else []
        self._tokens: list[int] = tokens.tolist()
        self._logprobs = dict(zip(scored, entries, strict=True))

    def verify(self, scheduled: Scheduled, rows: range) -> Sampled | JobFailed:
        sequence, draft = scheduled.sequence, scheduled.draft
        try:
            return verify(sequence, draft, rows, self._token, self._logprob, looked_ahead=True)
        except Exception as error:
            return job_failure(error)

    def _token(self, row: int) -> int:
        if row in self._errors:
            raise self._errors[row]
        if self._tokens[row] == NO_TOKEN:
            raise JobFailed(_NOT_FINITE)
        return self._tokens[row]

    def _logprob(self, row: int, token: int, alternatives: int) -> TokenLogprob:
        (ids, logprobs), best = self._logprobs[row], slice(1, 1 + alternatives)
        if math.isnan(logprobs[0]):
            raise JobFailed(_NOT_FINITE)
        return TokenLogprob(token, logprobs[0], array("i", ids[best]), array("f", logprobs[best]))
