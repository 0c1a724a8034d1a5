"""Decide which sequences run, as far as slots and KV blocks allow.

A tenant's sequences go first come, first served. Between tenants, the one that holds the least of
the KV cache for its share goes first, and the one that holds the most is preempted.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping

from tokenwire_backends.runtime.batch import Batch
from tokenwire_backends.runtime.kv_cache import KvCacheManager
from tokenwire_backends.runtime.kv_cache.radix_tree import common_prefix
from tokenwire_backends.runtime.runner import Runner, Scheduled
from tokenwire_backends.runtime.sequence import Sequence

# A new sequence must leave each running one room for this many tokens, or it would be preempted
# before its prefill had paid off.
_HEADROOM_TOKENS = 32
# Changing the batch key makes the engine plan its memory anew, so each key runs for several steps.
_STEPS_PER_TURN = 8
# Waiting for a prefix that another sequence is computing costs a step, so it must save this much.
_MIN_AWAITED_PREFIX = 16


class Scheduler:
    """A scheduler that keeps KV blocks allocated for all the `ids` of every running sequence.

    One sequence always fits alone, so the oldest is never preempted and the loop always makes
    progress.
    """

    def __init__(self, runner: Runner, cache: KvCacheManager) -> None:
        self._runner, self._cache = runner, cache
        self._waiting: list[Sequence] = []
        self._running: list[Sequence] = []  # The oldest comes first.
        # A waiting sequence maps to the one that is computing its prefix, and that prefix's length.
        self._followers: dict[Sequence, tuple[Sequence, int]] = {}
        # Batch keys take turns, and the first is the current one.
        self._turns: deque[str] = deque()
        self._steps_in_turn = 0

    @property
    def idle(self) -> bool:
        return not (self._running or self._waiting)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence, *, keep_prefix: bool) -> bool:
        """Return False if the sequence had already left."""
        self._followers.pop(sequence, None)
        if sequence in self._running:
            self._stop(sequence, keep_prefix=keep_prefix)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)
        else:
            return False
        return True

    def isolate(self, sequences: list[Sequence]) -> None:
        """Recompute each sequence of a failed batch alone, to learn which one made it fail."""
        for sequence in sequences:
            self._stop(sequence, keep_prefix=False)
            sequence.isolated = True
        self._waiting[:0] = sequences

    def schedule(self, speed: float) -> list[Scheduled]:
        """Return the next forward pass, which is empty only if no running sequence is ready.

        `speed` is the share of its threads that the engine has for this step. It scales prefill.
        """
        self._save_states()
        self._extend_running()
        self._admit()
        ready = [sequence for sequence in self._running if not sequence.awaits_mask]
        isolated = [sequence for sequence in ready if sequence.isolated]
        sequences = isolated[:1] or self._round_robin_group(ready)
        awaited = [(each, end) for each, end in self._followers.values() if each.computed < end]
        chunk_ends = self._cache.chunk_ends(awaited)
        return Batch(sequences, self._runner.sizes.batch_tokens, chunk_ends, speed).scheduled

    def _save_states(self) -> None:
        """Save those that the last step reached. Its tokens are already on their way to callers."""
        for sequence in self._running:
            if sequence.save_points:
                self._cache.save_states(sequence)

    def _extend_running(self) -> None:
        """Allocate blocks for new tokens, preempting sequences if the cache is full."""
        while not self._cache.extend_all(self._running):
            self._preempt(self._preemption_order(self._held_tokens())[0])

    def _admit(self) -> None:
        waiting = list(self._waiting)
        if len({each.job.tenant for each in waiting}) > 1:
            held = self._held_tokens()
            waiting.sort(key=lambda each: held[each.job.tenant])
        for sequence in waiting:
            if len(self._running) == self._runner.sizes.slots:
                return
            if self._waits_for_prefix(sequence):
                continue
            while not self._allocate(sequence):
                if not (victim := self._makes_way_for(sequence)):
                    return
                self._preempt(victim)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.prefilled
            self._waiting.remove(sequence)
            self._running.append(sequence)
            self._cache.save_states(sequence)

    def _allocate(self, sequence: Sequence) -> bool:
        return self._cache.allocate(sequence, headroom=_HEADROOM_TOKENS * len(self._running))

    def _held_tokens(self) -> defaultdict[str, float]:
        """Return the tokens of each tenant's running sequences, divided by its share."""
        held = defaultdict[str, float](float)
        for sequence in self._running:
            held[sequence.job.tenant] += _weight(sequence)
        return held

    def _preemption_order(self, held: Mapping[str, float]) -> list[Sequence]:
        """Start with the newest sequence of the tenant that holds the most. Spare the oldest."""
        newest_first = self._running[:0:-1]
        return sorted(newest_first, key=lambda each: -held[each.job.tenant])

    def _makes_way_for(self, sequence: Sequence) -> Sequence | None:
        """Return a sequence to preempt, whose tenant would still hold more than this one's.

        A tenant with nothing running may preempt any that keeps a sequence.
        """
        counts, tenant = Counter(each.job.tenant for each in self._running), sequence.job.tenant
        if counts[tenant] == len(self._running):
            return None
        for victim in self._preemption_order(held := self._held_tokens()):
            holds_more = held[victim.job.tenant] - _weight(victim) >= held[tenant] + _weight(
                sequence
            )
            if holds_more or (counts[victim.job.tenant] > 1 and not counts[tenant]):
                return victim
        return None

    def _preempt(self, sequence: Sequence) -> None:
        """Free the sequence's blocks. What the cache does not keep of them is recomputed later."""
        self._stop(sequence, keep_prefix=True)
        self._waiting.insert(0, sequence)

    def _waits_for_prefix(self, sequence: Sequence) -> bool:
        if following := self._followers.get(sequence):
            leader, length = following
            if leader in self._running and leader.computed < length and not leader.awaits_mask:
                return True
            del self._followers[sequence]
        prefilling = (each for each in self._running if not (each.decoding or each.awaits_mask))
        leaders = [each for each in prefilling if each.partition == sequence.partition]
        if not (leaders and self._cache.shares_with(sequence)):
            return False
        longest = self._cache.longest_prefix(sequence) + _MIN_AWAITED_PREFIX - 1
        for leader in leaders:
            limit = min(len(leader.ids), sequence.logits_from)
            length = common_prefix(leader.keys, sequence.keys, limit, above=longest)
            if length > leader.computed:
                self._followers[sequence], longest = (leader, length), length
        return sequence in self._followers

    def _round_robin_group(self, ready: list[Sequence]) -> list[Sequence]:
        adapters = {sequence.job.adapter for sequence in ready}
        if len(set(map(self._runner.batch_key, adapters))) < 2:
            return ready
        by_key: dict[str, list[Sequence]] = {}
        for sequence in ready:
            by_key.setdefault(self._runner.batch_key(sequence.job.adapter), []).append(sequence)
        self._turns += [key for key in by_key if key not in self._turns]
        self._steps_in_turn += 1
        while self._steps_in_turn > _STEPS_PER_TURN or self._turns[0] not in by_key:
            self._turns.rotate(-1)
            self._steps_in_turn = 1
        return by_key[self._turns[0]]

    def _stop(self, sequence: Sequence, *, keep_prefix: bool) -> None:
        self._running.remove(sequence)
        self._cache.free(sequence, keep_prefix=keep_prefix)
        sequence.decoding = False


def _weight(sequence: Sequence) -> float:
    return len(sequence.ids) / sequence.job.share
