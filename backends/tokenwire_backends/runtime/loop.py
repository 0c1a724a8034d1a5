"""One step of the batch loop: schedule, run, record."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol, Self, TypeAlias

from tokenwire_backends.capabilities import TOKEN_CAPABILITIES, Capability
from tokenwire_backends.errors import EngineDead, JobFailed, job_failure
from tokenwire_backends.interface import EngineStats, Step
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.runtime.cores import EngineThreads
from tokenwire_backends.runtime.costs import StepCosts
from tokenwire_backends.runtime.drafts.drafter import Drafter, GrammarDrafter
from tokenwire_backends.runtime.drafts.ngrams import NgramDrafter
from tokenwire_backends.runtime.drafts.speculator import Speculator
from tokenwire_backends.runtime.kv_cache import KvCacheManager, KvStoreFailed
from tokenwire_backends.runtime.masks import PendingMasks
from tokenwire_backends.runtime.runner import Runner, Sampled, Scheduled
from tokenwire_backends.runtime.scheduler import Scheduler
from tokenwire_backends.runtime.sequence import Sequence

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


def loop_capabilities(*, exact: bool) -> frozenset[str]:
    """Return the capabilities of a `BatchLoop`.

    `exact` says that the shape of a batch cannot change a token, as it can in 8 or 16 bits.
    """
    return TOKEN_CAPABILITIES | ({Capability.EXACT_RESUME} if exact else set())


class BatchLoop:
    """The `StepLoop` for a `Runner`."""

    def __init__(
        self,
        runner: Runner,
        options: LoadOptions,
        costs: StepCosts,
        threads: EngineThreads | None = None,
    ) -> None:
        self.runner, self.close, self.costs, self.threads = runner, runner.close, costs, threads
        caching = not options.no_prefix_cache
        self.cache = KvCacheManager(runner.kv_store, runner.sizes, prefix_caching=caching)
        self._scheduler = Scheduler(runner, self.cache)
        self._masks = PendingMasks()
        self._speculator = Speculator(runner, self.cache, costs)
        if runner.kv_store.max_draft_tokens and not options.no_speculation:
            self._speculator.drafters = [GrammarDrafter(), NgramDrafter(shares_answers=caching)]
        self._recomputed = 0

    @classmethod
    def tuned(
        cls, runner: Runner, options: LoadOptions, threads: EngineThreads | None = None
    ) -> Self:
        """Tune the loop to what the runner's steps cost on this machine."""
        log.info("%s", runner.sizes)
        costs = StepCosts.measure(runner)
        log.info("%s", costs)
        return cls(runner, options, costs, threads)

    def use_model(self, drafter: Drafter) -> None:
        """Have a model draft where the grammar and the n-grams have nothing better."""
        self._speculator.drafters.append(drafter)

    @property
    def idle(self) -> bool:
        return self._scheduler.idle

    def stats(self) -> EngineStats:
        drafts = self._speculator.counts()
        return EngineStats(
            cache_use=self.cache.use,
            evicted_prefixes=self.cache.evictions,
            recomputed_tokens=self._recomputed,
            accepted_drafts=sum(each.accepted for each in drafts.values()),
            rejected_drafts=sum(each.rejected for each in drafts.values()),
            drafts=drafts,
        )

    def add(self, sequence: Sequence) -> None:
        if sequence.job.constraint:
            with suppress(JobFailed):  # Its first step will meet the same fault, and report it.
                self._jump_forward(sequence)
        self._scheduler.add(sequence)

    def remove(self, sequence: Sequence, *, keep_prefix: bool = True) -> None:
        if self._scheduler.remove(sequence, keep_prefix=keep_prefix):
            self._masks.forget(sequence)
            self.runner.forget(sequence)
            self._speculator.forget(sequence)

    def step(self) -> list[Outcome]:
        started = time.perf_counter()
        self.cache.follow_memory()
        try:
            batch = self._scheduler.schedule(self.threads.make_room() if self.threads else 1)
        except KvStoreFailed as error:
            return [self._fail(error.sequence, error)]
        outcomes = self._run(batch) if batch else []
        for sequence in self._masks.collect(time.perf_counter() - started if batch else None):
            outcomes += self._resume(sequence)
        return outcomes

    def _run(self, batch: list[Scheduled]) -> list[Outcome]:
        self._speculator.add_drafts(batch)
        try:
            results = self.runner.run(batch)
        except EngineDead:
            raise
        except Exception as error:
            return self._recover([scheduled.sequence for scheduled in batch], error)
        self._speculator.observe(batch)
        return [self._record(*pair) for pair in zip(batch, results, strict=True)]

    def _record(self, scheduled: Scheduled, result: Sampled | JobFailed) -> Outcome:
        sequence = scheduled.sequence
        if isinstance(result, JobFailed):
            return self._fail(sequence, result)
        try:
            self._record_computed(scheduled, result)
        except KvStoreFailed as error:
            return self._fail(sequence, error)
        if not result.token_ids:
            cached = sequence.cached_tokens or 0
            return sequence, Step((), sequence.prefilled, cached, (), result.prompt_logprobs)
        sequence.decoding, sequence.isolated = True, False
        for token in result.token_ids:
            sequence.append(token)
        if sequence.finished:
            self.remove(sequence)
        elif sequence.job.constraint:
            self._masks.add(sequence)
        return sequence, sequence.report(result.logprobs, result.prompt_logprobs)

    def _record_computed(self, scheduled: Scheduled, result: Sampled) -> None:
        sequence, segment = scheduled.sequence, scheduled.segment
        sequence.computed += len(segment.token_ids)
        sequence.logits_from += len(result.prompt_logprobs)
        if segment.draft_tokens:
            accepted = len(result.token_ids) - 1
            self._speculator.record(sequence, accepted)
            sequence.computed -= segment.draft_tokens - accepted
            self.cache.discard_draft(sequence)
        if segment.start < sequence.most_computed:
            self._recomputed += min(sequence.computed, sequence.most_computed) - segment.start
        if sequence.computed > sequence.most_computed:
            sequence.most_computed = sequence.computed

    def _resume(self, sequence: Sequence) -> Iterator[Outcome]:
        """Go on with a sequence whose grammar worker has answered."""
        try:
            self._jump_forward(sequence)
        except Exception as error:
            yield self._fail(sequence, job_failure(error))
            return
        if sequence.decoding and sequence.reported < len(sequence.ids):
            yield sequence, sequence.report(())
        if sequence.finished:
            self.remove(sequence)

    def _jump_forward(self, sequence: Sequence) -> None:
        """Append the tokens that the constraint forces, unless their logprobs are wanted."""
        job, constraint = sequence.job, sequence.job.constraint
        assert constraint
        wants_logprobs = job.logprobs is not None or sequence.logits_from < len(sequence.ids) - 1
        step_tokens = sequence.pending if sequence.decoding else 1
        while not sequence.finished:
            if constraint.prepare():
                self._masks.add(sequence)
                return
            token = constraint.forced()
            if token is None or wants_logprobs:
                return
            # Only a step can report the end, so a sequence that has had none stops short of it.
            ends_early = not sequence.decoding and sequence.would_finish(token)
            if ends_early or self.costs.of(step_tokens) >= _MAX_JUMP_FORWARD_COST:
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
