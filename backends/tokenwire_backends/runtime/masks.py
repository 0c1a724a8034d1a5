"""Keep constrained sequences out of the batch until their masks are ready."""

from collections.abc import Iterator
from concurrent import futures
from typing import Any

from tokenwire_backends.runtime.sequence import Sequence

# The sequences that are ready wait this share of a step for the others, within these bounds.
_WAIT_SHARE = 0.25
_LEAST_WAIT_SECONDS, _MOST_WAIT_SECONDS = 0.001, 0.01


class PendingMasks:
    """A step waits briefly for the masks that it asked for, and never again for a late one."""

    def __init__(self) -> None:
        self._work: dict[Sequence, futures.Future[Any] | None] = {}
        self._new: list[futures.Future[Any]] = []

    def add(self, sequence: Sequence) -> None:
        """Ask what may come next in a constrained sequence, which waits until it is collected."""
        assert sequence.job.constraint
        work = self._work[sequence] = sequence.job.constraint.prepare()
        sequence.awaits_mask = True
        if work:
            self._new.append(work)

    def forget(self, sequence: Sequence) -> None:
        if work := self._work.pop(sequence, None):
            work.cancel()
            self._new = [other for other in self._new if other is not work]

    def collect(self, step_seconds: float | None) -> Iterator[Sequence]:
        """Yield the sequences that wait no longer. `None` means that no sequence could run."""
        if not self._work:
            return
        if step_seconds is None:
            pending = filter(None, self._work.values())
            futures.wait(pending, _MOST_WAIT_SECONDS, futures.FIRST_COMPLETED)
        else:
            wait = min(max(step_seconds * _WAIT_SHARE, _LEAST_WAIT_SECONDS), _MOST_WAIT_SECONDS)
            futures.wait(self._new, wait)
        self._new = []
        for sequence in [each for each, work in self._work.items() if not work or work.done()]:
            del self._work[sequence]
            sequence.awaits_mask = False
            yield sequence
