"""A `Runner` that samples where the logits are, so that only ids and logprobs come back."""

from array import array
from collections.abc import Iterator
from collections.abc import Sequence as Items
from contextlib import suppress
from dataclasses import dataclass

import torch

from tokenwire_backends.errors import JobFailed, job_failure
from tokenwire_backends.interface import TokenLogprob
from tokenwire_backends.runtime.runner import Sampled, Scheduled
from tokenwire_backends.runtime.sequence import Sequence
from tokenwire_backends.transformers.device import fatal_device_errors
from tokenwire_backends.transformers.gpu.cuda import upload
from tokenwire_backends.transformers.gpu.logprobs import DeviceLogprobs, narrowed
from tokenwire_backends.transformers.gpu.sampler import NO_TOKEN, Row, sample
from tokenwire_backends.transformers.model import TorchModel


@dataclass(slots=True)
class _Plan:
    """What one sequence needs of its rows of logits: first the prompt's, then the sampled ones."""

    scheduled: Scheduled
    first_row: int
    prompt_ids: list[int]
    rows: list[Row]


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
        plans: list[_Plan | JobFailed] = []
        first_row = 0
        for scheduled in batch:
            try:
                plans.append(self._plan(scheduled, first_row))
            except Exception as error:
                plans.append(job_failure(error))
            first_row += scheduled.segment.logit_rows
        tokens, token_logprobs = _compute(
            logits, [plan for plan in plans if isinstance(plan, _Plan)]
        )
        return [
            _verify(plan, tokens, token_logprobs) if isinstance(plan, _Plan) else plan
            for plan in plans
        ]

    def _plan(self, scheduled: Scheduled, first_row: int) -> _Plan:
        sequence, count = scheduled.sequence, scheduled.segment.logit_rows
        known = sequence.ids[sequence.logits_from + 1 : sequence.logits_from + 1 + count]
        plan = _Plan(scheduled, first_row, known, [])
        if count > len(known):
            rows = self._rows(sequence, scheduled.draft)
            plan.rows.append(next(rows))
            if scheduled.draft:
                # An error further along the draft fails the job only if its answer gets there.
                with suppress(JobFailed):
                    plan.rows.extend(rows)
        return plan

    def _rows(self, sequence: Sequence, draft: Items[int]) -> Iterator[Row]:
        """Yield a row for the next token, and one after each draft token that can be accepted."""
        job = sequence.job
        constraint = job.constraint.copy() if job.constraint and draft else job.constraint
        reach = min(sequence.generated, job.bans.reach)
        recent = sequence.ids[len(sequence.ids) - reach :]
        for length in range(len(draft) + 1):
            if length and draft[length - 1] in job.ending_ids:
                return
            forced, allowed = None, b""
            if constraint:
                if length:
                    if not constraint.allows(draft[length - 1]):
                        return
                    constraint.accept(draft[length - 1])
                    if not constraint.is_ready_for_draft():
                        return
                forced = constraint.forced()
                allowed = constraint.allowed_bits() if forced is None else b""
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


def _compute(
    logits: torch.Tensor, plans: list[_Plan]
) -> tuple[dict[int, int], dict[int, TokenLogprob]]:
    """Return the sampled tokens and the logprobs that were asked for, by row of `logits`."""
    rows: dict[int, Row] = {}
    known: dict[int, int] = {}
    logprob_rows: list[int] = []
    alternatives = 0
    for plan in plans:
        job, first_sampled = plan.scheduled.sequence.job, plan.first_row + len(plan.prompt_ids)
        rows.update(enumerate(plan.rows, first_sampled))
        if plan.prompt_ids:
            known.update(enumerate(plan.prompt_ids, plan.first_row))
            logprob_rows += range(plan.first_row, first_sampled)
            alternatives = max(alternatives, job.prompt_logprobs or 0)
        if job.logprobs is not None:
            logprob_rows += range(first_sampled, first_sampled + len(plan.rows))
            alternatives = max(alternatives, job.logprobs)

    device = logits.device
    if logprob_rows:
        logprob_index = upload(logprob_rows, device)
        logprobs = DeviceLogprobs(logits[logprob_index], alternatives)
    if not (rows or logprob_rows):
        return {}, {}
    if len(rows) == len(logits):
        tokens = sample(logits, list(rows.values()))
    else:
        tokens = upload([known.get(row, NO_TOKEN) for row in range(len(logits))], device)
        if rows:
            index = upload(list(rows), device)
            tokens[index] = sample(logits[index], list(rows.values()))
    token_logprobs = logprobs.download(tokens[logprob_index]) if logprob_rows else []
    return dict(enumerate(tokens.tolist())), dict(zip(logprob_rows, token_logprobs, strict=True))


def _verify(
    plan: _Plan, tokens: dict[int, int], token_logprobs: dict[int, TokenLogprob]
) -> Sampled | JobFailed:
    """Take a sequence's tokens up to the first that differs from its draft."""
    job, draft, result = plan.scheduled.sequence.job, plan.scheduled.draft, Sampled()
    first_sampled = plan.first_row + len(plan.prompt_ids)
    try:
        for row in range(plan.first_row, first_sampled):
            result.prompt_logprobs.append(narrowed(token_logprobs[row], job.prompt_logprobs or 0))
        for index in range(len(plan.rows)):
            if (token := tokens[first_sampled + index]) == NO_TOKEN:
                raise JobFailed("the model gave a logit that is not finite")
            result.token_ids.append(token)
            if job.logprobs is not None:
                result.logprobs.append(
                    narrowed(token_logprobs[first_sampled + index], job.logprobs)
                )
            if index == len(draft) or token != draft[index]:
                break
    except Exception as error:
        return job_failure(error)
    if job.constraint:
        job.constraint.extend(result.token_ids)
    return result
