"""Decide which tokens go into the next step: continuous batching with chunked prefill."""

from collections import deque

from tokenwire_backends.batching.runner import Runner, Segment
from tokenwire_backends.batching.sequence import Sequence

# A newcomer must leave each running sequence room for this many tokens, or it would be evicted
# before its prefill had paid off.
_HEADROOM_TOKENS = 32
# Changing the batch key makes the engine plan its memory anew, so each key keeps it a while.
_STEPS_PER_TURN = 8
# Rows of logits in a step, beyond one for each sequence. A row is as long as the vocabulary.
_SCORED_ROWS = 63


class Scheduler:
    """Hands out slots and cache room, first come first served.

    Every running sequence has cache room for all of its `ids`. One sequence always fits alone, so
    the oldest is never evicted and the loop always makes progress.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._sizes = runner.sizes
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # Oldest first.
        self._free_slots = set(range(self._sizes.slots))
        self._turns: deque[str] = deque()  # Batch keys; the first has the turn.
        self._steps_in_turn = 0

    @property
    def idle(self) -> bool:
        return not (self._running or self._waiting)

    @property
    def cache_use(self) -> float:
        return sum(sequence.computed for sequence in self._running) / self._sizes.cache_tokens

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._vacate(sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def isolate(self, sequence: Sequence) -> None:
        """Compute a sequence afresh and alone, to learn whether it made its batch fail."""
        self._runner.free(sequence.slot)
        sequence.computed = 0
        sequence.suspect = True

    def schedule(self) -> dict[Sequence, Segment]:
        """The next batch, which is not empty unless the scheduler is idle."""
        self._evict()
        self._admit()
        suspects = [sequence for sequence in self._running if sequence.suspect]
        # Decoding goes first, so that a long prompt never takes a running stream's place.
        order = suspects[:1] or sorted(
            self._sharing_next_step(), key=lambda sequence: sequence.pending > 1
        )
        batch: dict[Sequence, Segment] = {}
        tokens_left, scored_left = self._sizes.batch_tokens, _SCORED_ROWS
        for sequence in order:
            start = sequence.computed
            end = min(len(sequence.ids), start + tokens_left, sequence.first_row + 1 + scored_left)
            if end > start:
                rows = max(0, end - sequence.first_row)
                tokens = sequence.ids[start:end]
                batch[sequence] = Segment(sequence.slot, start, tokens, rows, sequence.job.adapter)
                tokens_left -= len(tokens)
                scored_left -= max(0, rows - 1)
        return batch

    def _sharing_next_step(self) -> list[Sequence]:
        """The running sequences with the batch key whose turn it is."""
        by_key: dict[str, list[Sequence]] = {}
        for sequence in self._running:
            by_key.setdefault(self._runner.batch_key(sequence.job.adapter), []).append(sequence)
        if len(by_key) < 2:
            return self._running
        self._turns += [key for key in by_key if key not in self._turns]
        self._steps_in_turn += 1
        while self._steps_in_turn > _STEPS_PER_TURN or self._turns[0] not in by_key:
            self._turns.rotate(-1)
            self._steps_in_turn = 1
        return by_key[self._turns[0]]

    def _evict(self) -> None:
        """When answers outgrow the cache, the newest sequence waits and is recomputed later."""
        while self._cache_room() < 0:
            newest = self._running[-1]
            self._vacate(newest)
            self._waiting.appendleft(newest)

    def _admit(self) -> None:
        while self._waiting and self._free_slots:
            needed = len(self._waiting[0].ids) + _HEADROOM_TOKENS * len(self._running)
            if needed > self._cache_room():
                return
            sequence = self._waiting.popleft()
            sequence.slot = min(self._free_slots)
            self._free_slots.remove(sequence.slot)
            self._running.append(sequence)

    def _vacate(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._runner.free(sequence.slot)
        self._free_slots.add(sequence.slot)
        sequence.computed = 0

    def _cache_room(self) -> int:
        return self._sizes.cache_tokens - sum(len(sequence.ids) for sequence in self._running)
