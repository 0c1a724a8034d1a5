"""One step of the batch loop: schedule, run, record."""

import logging
from contextlib import suppress
from typing import Protocol, Self, TypeAlias

from tokenwire_backends.capabilities import TOKEN_CAPABILITIES, Capability
from tokenwire_backends.errors import EngineDead, JobFailed, job_failure
from tokenwire_backends.interface import EngineStats, Step
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.costs import StepCosts
from tokenwire_backends.runtime.kv_cache import KvCacheManager
from tokenwire_backends.runtime.runner import Runner, Sampled, Scheduled
from tokenwire_backends.runtime.scheduler import Scheduler
from tokenwire_backends.runtime.sequence import Sequence
from tokenwire_backends.runtime.speculation import Speculator

log = logging.getLogger(__name__)

# A step gives a sequence either its new tokens or the error that ended it.
Outcome: TypeAlias = tuple[Sequence, Step | JobFailed]

# Forced tokens hold up the other sequences, so jump-forward decoding may make a step cost at most
# this many one-token steps.
_MAX_JUMP_FORWARD_COST = 8


class StepLoop(Protocol):
    """A synchronous, single-threaded loop. It knows nothing of readers, so it waits for none."""

    @property
    def idle(self) -> bool: ...

    def add(self, sequence: Sequence) -> None: ...

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence wherever it is; one that has already left is ignored."""

    def step(self) -> list[Outcome]:
        """Advance the sequences. One that finishes or fails leaves by itself."""

    def stats(self) -> EngineStats: ...

    def close(self) -> None: ...


def loop_capabilities(*, float32: bool) -> frozenset[str]:
    """Return the capabilities of a `BatchLoop`.

    Exact resume needs float32: at lower precision, the shape of a batch can change a token.
    """
    return TOKEN_CAPABILITIES | ({Capability.EXACT_RESUME} if float32 else set())


class BatchLoop:
    """The `StepLoop` for a `Runner`."""

    def __init__(self, runner: Runner, options: LoadOptions, costs: StepCosts) -> None:
        self.runner, self.close, self._costs = runner, runner.close, costs
        caching = not options.no_prefix_cache
        self.cache = KvCacheManager(runner.kv_store, runner.sizes, prefix_caching=caching)
        self._scheduler = Scheduler(runner, self.cache)
        self._speculator = None
        if runner.kv_store.can_truncate and not options.no_speculation:
            self._speculator = Speculator(self.cache, costs, share_ngrams=caching)
        self._recomputed = self._accepted = self._rejected = 0

    @classmethod
    def tuned(cls, runner: Runner, options: LoadOptions) -> Self:
        """Tune the loop to what the runner's steps cost on this machine."""
        log.info("%s", runner.sizes)
        costs = StepCosts.measure(runner)
        log.info("%s", costs)
        return cls(runner, options, costs)

    @property
    def idle(self) -> bool:
        return self._scheduler.idle

    def stats(self) -> EngineStats:
        return EngineStats(
            cache_use=self.cache.use,
            recomputed_tokens=self._recomputed,
            accepted_drafts=self._accepted,
            rejected_drafts=self._rejected,
        )

    def add(self, sequence: Sequence) -> None:
        with suppress(JobFailed):  # Its first step will meet the same fault, and report it.
            self._jump_forward(sequence)
        self._scheduler.add(sequence)

    def remove(self, sequence: Sequence, *, keep_prefix: bool = True) -> None:
        if self._scheduler.remove(sequence, keep_prefix=keep_prefix):
            self.runner.forget(sequence)
            if self._speculator:
                self._speculator.forget(sequence)

    def step(self) -> list[Outcome]:
        batch = self._scheduler.schedule()
        if self._speculator:
            self._speculator.add_drafts(batch, self.runner.sizes.batch_tokens)
        try:
            results = self.runner.run(batch)
        except EngineDead:
            raise
        except Exception as error:
            return self._recover([scheduled.sequence for scheduled in batch], error)
        return [self._record(*pair) for pair in zip(batch, results, strict=True)]

    def _record(self, scheduled: Scheduled, result: Sampled | JobFailed) -> Outcome:
        sequence = scheduled.sequence
        if isinstance(result, JobFailed):
            return self._fail(sequence, result)
        self._record_computed(scheduled, result)
        if not result.token_ids:
            cached = sequence.cached_tokens or 0
            return sequence, Step((), sequence.prefilled, cached, (), result.prompt_logprobs)
        sequence.decoding, sequence.isolated = True, False
        for token in result.token_ids:
            sequence.append(token)
        if sequence.job.constraint:
            try:
                self._jump_forward(sequence)
            except Exception as error:
                return self._fail(sequence, job_failure(error))
        if sequence.finished:
            self.remove(sequence)
        return sequence, sequence.report(result.logprobs, result.prompt_logprobs)

    def _record_computed(self, scheduled: Scheduled, result: Sampled) -> None:
        sequence, segment = scheduled.sequence, scheduled.segment
        sequence.computed += len(segment.token_ids)
        sequence.logits_from += len(result.prompt_logprobs)
        if scheduled.draft:
            accepted = len(result.token_ids) - 1
            self._accepted += accepted
            if rejected := len(scheduled.draft) - accepted:
                self._rejected += rejected
                sequence.computed -= rejected
                self.cache.discard_draft(sequence)
        if segment.start < sequence.most_computed:
            self._recomputed += min(sequence.computed, sequence.most_computed) - segment.start
        if sequence.computed > sequence.most_computed:
            sequence.most_computed = sequence.computed

    def _jump_forward(self, sequence: Sequence) -> None:
        """Append the tokens that the constraint forces, unless their logprobs are wanted."""
        job, constraint = sequence.job, sequence.job.constraint
        wants_logprobs = job.logprobs is not None or sequence.logits_from < len(sequence.ids) - 1
        if not constraint or wants_logprobs:
            return
        step_tokens = 1
        while not sequence.finished and self._costs.of(step_tokens) < _MAX_JUMP_FORWARD_COST:
            token = constraint.forced()
            # Only a step can report the end, so a sequence that has had none stops short of it.
            if token is None or (not sequence.decoding and sequence.would_finish(token)):
                return
            constraint.accept(token)
            sequence.append(token)
            step_tokens += 1

    def _recover(self, batch: list[Sequence], error: Exception) -> list[Outcome]:
        """Fail a sequence that ran alone, or isolate the sequences of a larger failed batch."""
        if len(batch) == 1:
            return [self._fail(batch[0], job_failure(error))]
        kind = type(error).__name__
        log.warning("a batch of %d failed (%s); each will run alone", len(batch), kind)
        self._scheduler.isolate(batch)
        return []

    def _fail(self, sequence: Sequence, failure: JobFailed) -> Outcome:
        self.remove(sequence, keep_prefix=False)
        return sequence, failure
