"""Decide which sequences run: first come, first served, as far as slots and cache allow."""

from collections import deque

from tokenwire_backends.runtime.cache import Cache, common_prefix
from tokenwire_backends.runtime.runner import Runner
from tokenwire_backends.runtime.sequence import Sequence

# A newcomer must leave each running sequence room for this many tokens, or it would be evicted
# before its prefill had paid off.
_HEADROOM_TOKENS = 32
# Changing the batch key makes the engine plan its memory anew, so each key keeps it a while.
_STEPS_PER_TURN = 8
# Waiting for a prefix that another sequence is computing costs a step, so it must save this much.
_WORTH_A_WAIT = 16


class Scheduler:
    """Every running sequence has cache room for all of its `ids`. One sequence always fits alone,
    so the oldest is never evicted and the loop always makes progress."""

    def __init__(self, runner: Runner, *, sharing: bool) -> None:
        self.cache = Cache(runner, sharing=sharing)
        self._runner = runner
        self._sharing = sharing
        self._waiting: list[Sequence] = []
        self._running: list[Sequence] = []  # Oldest first.
        # For a waiting sequence: the one that is computing its prefix, and that prefix's length.
        self._followers: dict[Sequence, tuple[Sequence, int]] = {}
        self._turns: deque[str] = deque()  # Batch keys; the first has the turn.
        self._steps_in_turn = 0

    @property
    def idle(self) -> bool:
        return not (self._running or self._waiting)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence, *, keep_prefix: bool = True) -> None:
        self._followers.pop(sequence, None)
        if sequence in self._running:
            self._vacate(sequence, keep_prefix=keep_prefix)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def isolate(self, sequence: Sequence) -> None:
        """Compute a sequence afresh and alone, to learn whether it made its batch fail."""
        sequence.suspect, sequence.decoding = True, False
        self.cache.release(sequence, keep=False)
        self.cache.seat(sequence)

    def next_step(self) -> list[Sequence]:
        """Those that may share the next forward pass; none only if the scheduler is idle."""
        self._evict()
        self._admit()
        suspects = [sequence for sequence in self._running if sequence.suspect]
        return suspects[:1] or self._with_the_turn()

    def pauses(self) -> dict[Sequence, int]:
        """Where a prefill must end its step, since a state can be copied only as it is then."""
        if self._runner.can_rewind:
            return {}
        ahead = [(leader, end) for leader, end in self._followers.values() if leader.computed < end]
        return dict(sorted(ahead, key=lambda pause: -pause[1]))

    def make_room(self, extra_tokens: int = 0) -> bool:
        """For all that the running sequences have pending, and some more. False if it cannot."""
        pending = sum(len(sequence.ids) - sequence.computed for sequence in self._running)
        return self.cache.make_room(pending + extra_tokens)

    def _with_the_turn(self) -> list[Sequence]:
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
        while not self.make_room():
            newest = self._running[-1]
            self._vacate(newest, keep_prefix=True)
            self._waiting.insert(0, newest)

    def _admit(self) -> None:
        for sequence in list(self._waiting):
            if len(self._running) == self._runner.sizes.slots:
                return
            if self._waits_for_prefix(sequence):
                continue
            self.cache.seat(sequence)
            if not self.make_room(sequence.pending + _HEADROOM_TOKENS * len(self._running)):
                self.cache.release(sequence, keep=True)
                self.make_room()  # What it had copied may have taken the others' room.
                return
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.prefilled
            self._waiting.remove(sequence)
            self._running.append(sequence)

    def _waits_for_prefix(self, sequence: Sequence) -> bool:
        if following := self._followers.get(sequence):
            leader, length = following
            if leader in self._running and leader.computed < length:
                return True
            del self._followers[sequence]
        leaders = [s for s in self._running if not s.decoding and s.partition == sequence.partition]
        if not (self._sharing and leaders):
            return False
        longest = self.cache.longest_prefix(sequence) + _WORTH_A_WAIT - 1
        for leader in leaders:
            limit = min(len(leader.ids), sequence.first_row)
            length = common_prefix(leader.ids, sequence.ids, limit, above=longest)
            if length > leader.computed:
                self._followers[sequence], longest = (leader, length), length
        return sequence in self._followers

    def _vacate(self, sequence: Sequence, *, keep_prefix: bool) -> None:
        self._running.remove(sequence)
        self.cache.release(sequence, keep=keep_prefix)
        sequence.decoding = False
