"""One step of the batch loop: schedule, run, sample."""

import logging
from typing import TypeAlias

from tokenwire_backends.batching.runner import Logits, Runner
from tokenwire_backends.batching.scheduler import Scheduler
from tokenwire_backends.batching.sequence import Sequence
from tokenwire_backends.errors import EngineDead, JobFailed, first_line

log = logging.getLogger(__name__)

# What a step did for one sequence: its new token, or the error that ended it.
Outcome: TypeAlias = tuple[Sequence, int | JobFailed]


class BatchLoop:
    """Synchronous and single-threaded: it knows nothing of readers, so it never waits for one."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.scheduler = Scheduler(runner)

    def step(self) -> list[Outcome]:
        batch = self.scheduler.schedule()
        try:
            rows = iter(self._runner.run(list(batch.values())))
        except EngineDead:
            raise
        except Exception as error:
            return self._recover(list(batch), error)
        outcomes = []
        for sequence, segment in batch.items():
            sequence.computed += len(segment.token_ids)
            if segment.logit_rows:
                outcomes.append(self._sample(sequence, next(rows)))
        return outcomes

    def _sample(self, sequence: Sequence, logits: Logits) -> Outcome:
        try:
            token = sequence.extend(logits)
        except Exception as error:
            return self._fail(sequence, error)
        if sequence.finished:
            self.scheduler.remove(sequence)
        return sequence, token

    def _recover(self, batch: list[Sequence], error: Exception) -> list[Outcome]:
        """Blame a sequence only for a forward pass in which it ran alone."""
        if len(batch) == 1:
            return [self._fail(batch[0], error)]
        log.warning("a batch of %d failed (%s); each will run alone", len(batch), first_line(error))
        for sequence in batch:
            self.scheduler.isolate(sequence)
        return []

    def _fail(self, sequence: Sequence, cause: Exception) -> Outcome:
        self.scheduler.remove(sequence)
        failure = JobFailed(first_line(cause))
        failure.__cause__ = cause
        return sequence, failure
