"""One step of the batch loop: schedule, run, sample."""

import logging
from contextlib import suppress
from typing import Protocol, Self, TypeAlias

from tokenwire_backends.runtime.batch import Batch
from tokenwire_backends.runtime.runner import Logits, Runner, Segment
from tokenwire_backends.runtime.scheduler import Scheduler
from tokenwire_backends.runtime.sequence import Sequence
from tokenwire_backends.errors import EngineDead, JobFailed
from tokenwire_backends.interface import TOKEN_CAPABILITIES, EngineStats, LoadOptions, Step

log = logging.getLogger(__name__)

# What a step did for one sequence: its gain, or the error that ended it.
Outcome: TypeAlias = tuple[Sequence, Step | JobFailed]


class StepLoop(Protocol):
    """Synchronous and single-threaded: it knows nothing of readers, so it never waits for one."""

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
    """What a `BatchLoop` can do. With coarser numbers, the shape of a batch can change a token."""
    return TOKEN_CAPABILITIES | ({"exact_resume"} if float32 else set())


def job_failure(cause: Exception) -> JobFailed:
    failure = JobFailed("a step failed")  # The cause's own message may quote a token.
    failure.__cause__ = cause
    return failure


class BatchLoop:
    """The `StepLoop` for a `Runner`."""

    def __init__(self, runner: Runner, options: LoadOptions) -> None:
        self.runner = runner
        self._scheduler = scheduler = Scheduler(runner, sharing=not options.no_prefix_cache)
        self.remove, self.close = scheduler.remove, runner.close
        self._speculates = runner.can_rewind and not options.no_speculation
        self._recomputed = self._accepted = self._rejected = 0

    @property
    def idle(self) -> bool:
        return self._scheduler.idle

    def stats(self) -> EngineStats:
        return EngineStats(
            cache_use=self._scheduler.cache.use,
            recomputed_tokens=self._recomputed,
            accepted_drafts=self._accepted,
            rejected_drafts=self._rejected,
        )

    def warm_up(self) -> Self:
        """Page the weights in and start the thread pool before the first caller has to."""
        log.info("%s", self.runner.sizes)
        self.runner.run([Segment(slot=0, start=0, token_ids=[0], logit_rows=1)])
        self.runner.free(0)
        return self

    def add(self, sequence: Sequence) -> None:
        with suppress(JobFailed):  # Its first step will meet the same fault, and report it.
            sequence.jump()
        self._scheduler.add(sequence)

    def step(self) -> list[Outcome]:
        scheduler = self._scheduler
        batch = Batch(scheduler.next_step(), self.runner.sizes.batch_tokens, scheduler.pauses())
        if self._speculates:
            batch.add_guesses(scheduler.make_room)
        try:
            rows = self.runner.run(list(batch.segments.values()))
        except EngineDead:
            raise
        except Exception as error:
            return self._recover(list(batch.segments), error)
        outcomes = []
        for sequence, segment in batch.segments.items():
            own_rows, rows = rows[: segment.logit_rows], rows[segment.logit_rows :]
            outcomes.append(
                self._advance(sequence, segment, batch.drafts.get(sequence, []), own_rows)
            )
        return outcomes

    def _advance(
        self, sequence: Sequence, segment: Segment, draft: list[int], rows: Logits
    ) -> Outcome:
        written = segment.start + len(segment.token_ids)
        try:
            step = sequence.advance(len(segment.token_ids) - len(draft), rows, draft)
        except Exception as error:
            return self._fail(sequence, error)
        self._scheduler.cache.record(sequence, written)
        self._count(sequence, segment.start, len(draft), rejected=written - sequence.computed)
        if sequence.finished:
            self._scheduler.remove(sequence)
        return sequence, step

    def _count(self, sequence: Sequence, start: int, guessed: int, rejected: int) -> None:
        if start < sequence.furthest:
            self._recomputed += min(sequence.computed, sequence.furthest) - start
        sequence.furthest = max(sequence.furthest, sequence.computed)
        if guessed:
            sequence.drafter.learn(guessed, guessed - rejected)
            self._accepted += guessed - rejected
            self._rejected += rejected

    def _recover(self, batch: list[Sequence], error: Exception) -> list[Outcome]:
        """Blame a sequence only for a forward pass in which it ran alone."""
        if len(batch) == 1:
            return [self._fail(batch[0], error)]
        kind = type(error).__name__
        log.warning("a batch of %d failed (%s); each will run alone", len(batch), kind)
        for sequence in batch:
            self._scheduler.isolate(sequence)
        return []

    def _fail(self, sequence: Sequence, cause: Exception) -> Outcome:
        self._scheduler.remove(sequence, keep_prefix=False)
        return sequence, job_failure(cause)
