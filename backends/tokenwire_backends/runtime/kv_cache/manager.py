"""Give each sequence its KV memory, starting from the longest prefix that the cache holds.

That prefix may be cached, or belong to a sequence that still runs. When a sequence leaves, what it
holds stays as a cached prefix until its room is needed.
"""

import logging
import time
from collections.abc import Callable, Iterable
from itertools import islice

from tokenwire_backends.errors import EngineDead, JobFailed
from tokenwire_backends.runtime.kv_cache import saved_states
from tokenwire_backends.runtime.kv_cache.block_pool import fit_to_memory
from tokenwire_backends.runtime.kv_cache.memory import KvMemory
from tokenwire_backends.runtime.kv_cache.prefixes import Prefix, PrefixCache
from tokenwire_backends.runtime.kv_cache.radix_tree import common_prefix
from tokenwire_backends.runtime.kv_cache.slots import Stop
from tokenwire_backends.runtime.runner import KvStore
from tokenwire_backends.runtime.sequence import KvHolder, Sequence
from tokenwire_backends.runtime.sizing import Sizes

log = logging.getLogger(__name__)

_MIN_PREFIX = 4  # A shorter prefix saves less than it costs to share.
_MEMORY_CHECK_SECONDS = 1
_NOTHING = KvHolder()  # A sequence with no prefix starts from this.


class KvStoreFailed(JobFailed):
    """The engine could not copy or truncate a sequence's KV. The sequence must be removed."""

    def __init__(self, sequence: Sequence) -> None:
        super().__init__("its KV cache could not be copied or truncated")
        self.sequence = sequence


class KvCacheManager:
    def __init__(self, store: KvStore, sizes: Sizes, *, prefix_caching: bool) -> None:
        self._sizes, self._prefix_caching = sizes, prefix_caching
        self._memory = KvMemory(store, sizes, self._evict)
        self.pools, self._saves_states = self._memory.pools, self._memory.needs_saved_states
        self._running: dict[Sequence, None] = {}
        self._cached = PrefixCache(max_protected=sizes.slots)
        self._next_memory_check = 0.0
        self.evictions = 0  # This many prefixes have been dropped to make room.

    @property
    def use(self) -> float:
        """Return the share of the fullest pool that running sequences hold."""
        return max(pool.pinned_share for pool in self.pools)

    def follow_memory(self) -> None:
        """Fit a growing cache to the memory that is free now."""
        if self._sizes.assured_tokens and (now := time.monotonic()) >= self._next_memory_check:
            self._next_memory_check = now + _MEMORY_CHECK_SECONDS
            fit_to_memory(self.pools)

    def shares_with(self, sequence: Sequence) -> bool:
        """Return whether the sequence may start from a shared prefix.

        An isolated sequence may not, since the fault might lie in that prefix.
        """
        return self._prefix_caching and not sequence.isolated

    def longest_prefix(self, sequence: Sequence) -> int:
        return self._best_source(sequence)[1]

    def allocate(self, sequence: Sequence, *, headroom: int = 0) -> bool:
        """Give a sequence a slot and blocks for its ids, starting from the longest prefix.

        If that would not leave room for `headroom` more tokens, change nothing and return False.
        """
        source, length = self._best_source(sequence)
        if not self._memory.fits(source, length, len(sequence.ids), headroom):
            return False
        sequence.computed = length
        sequence.save_points, sequence.last_saved = self._plan_saves(sequence, source), 0
        consume = False
        if isinstance(source, Prefix):
            source.hits += 1
            self._cached.touch(source)
            # A prefix that would be evicted to make a slot for its own copy gives its slot instead.
            if consume := self._memory.slots.are_full and self._cached.next_to_evict() is source:
                self._cached.remove(source)
        _on_behalf_of(sequence, self._memory.fork, source, sequence, consume)
        self._memory.pin(sequence)
        self._running[sequence] = None
        return self.extend(sequence, len(sequence.ids))

    def extend(self, sequence: Sequence, length: int) -> bool:
        """Make room for `length` tokens, evicting cached prefixes. Return False if it cannot."""
        return self._memory.extend(sequence, length)

    def extend_all(self, sequences: Iterable[Sequence]) -> bool:
        """Make room for the ids of each sequence in turn. Return False if one has none."""
        memory = self._memory
        return all(memory.extend(each, len(each.ids)) for each in memory.outgrown(sequences))

    def discard_draft(self, sequence: Sequence) -> None:
        """Drop the rejected draft tokens that the last step wrote beyond `computed`."""
        _on_behalf_of(sequence, self._memory.truncate, sequence)

    def chunk_ends(self, awaited: list[Stop]) -> dict[Sequence, int]:
        """Return where prefill chunks must end, for `awaited` prefixes and for saved states."""
        if not self._saves_states:
            return {}
        save_points = [(each, point) for each in self._running for point in each.save_points]
        ends = self._memory.chunk_ends(awaited, save_points)
        return dict(sorted(ends, key=lambda stop: -stop[1]))

    def save_states(self, sequence: Sequence) -> None:
        """Cache a copy of the sequence at each of its save points that it has reached."""
        while sequence.save_points and sequence.save_points[0] <= sequence.computed:
            length = sequence.save_points.pop(0)
            if state := self._save(sequence, length):
                sequence.last_saved = length
                # Under pressure, each recent conversation keeps the one that its next turn needs.
                if not sequence.save_points:
                    self._cached.protect(state)

    def free(self, sequence: Sequence, *, keep_prefix: bool) -> None:
        if keep_prefix:
            self.save_states(sequence)
        del self._running[sequence]
        self._memory.unpin(sequence)
        if keep_prefix and self._prefix_caching and sequence.computed >= _MIN_PREFIX:
            self._keep(sequence)
        else:
            self._memory.release(sequence)
        sequence.take_over(KvHolder())

    def _best_source(self, sequence: Sequence) -> tuple[KvHolder, int]:
        """Return what holds the longest prefix that the sequence can start from, and its length."""
        if not self.shares_with(sequence):
            return _NOTHING, 0
        best, longest = _NOTHING, _MIN_PREFIX - 1
        for other in self._running:
            if other.partition == sequence.partition:
                limit = min(other.computed, sequence.logits_from)
                length = common_prefix(other.keys, sequence.keys, limit, above=longest)
                if length and self._memory.can_resume(other, length):
                    best, longest = other, length
        for prefix, length in self._cached.matches(sequence, sequence.logits_from):
            if length <= longest:
                break
            if self._memory.can_resume(prefix, length):
                return prefix, length
        return best, 0 if best is _NOTHING else longest

    def _plan_saves(self, sequence: Sequence, source: KvHolder) -> list[int]:
        if not (self._saves_states and self.shares_with(sequence)):
            return []
        matches = self._cached.matches(sequence, sequence.answer_start)
        branch = max((min(length, prefix.stable) for prefix, length in matches), default=0)
        for other in self._running:
            if other.partition == sequence.partition:
                limit = min(other.answer_start, sequence.answer_start)
                branch = common_prefix(other.keys, sequence.keys, limit, above=branch) or branch
        from_state = isinstance(source, Prefix) and source.stable == sequence.computed
        saved = sequence.computed if from_state else 0
        return saved_states.plan(
            sequence, saved=saved, branch=branch, batch_tokens=self._sizes.batch_tokens
        )

    def _save(self, sequence: Sequence, length: int) -> Prefix | None:
        """Return a cached copy of the sequence's first `length` tokens, if there can be one."""
        if not self._memory.can_resume(sequence, length):
            return None
        earlier = []
        for prefix, common in self._cached.matches(sequence, length):
            if common == prefix.computed == length:
                self._cached.touch(prefix)
                return prefix
            if common >= prefix.stable:
                earlier.append(prefix)
        has_slot = self._cached or not self._memory.slots.are_full
        if not (has_slot and self._memory.fits(sequence, length, length)):
            return None
        for prefix in earlier:
            self._cached.unprotect(prefix)
        for prefix in saved_states.superseded(earlier, length):
            self._drop(prefix)
        state = Prefix(computed=length, stable=length)
        try:
            _on_behalf_of(sequence, self._memory.fork, sequence, state)
        except KvStoreFailed as error:
            log.warning("a state could not be saved (%s)", type(error.__cause__).__name__)
            return None
        self._cached.add(state, sequence)
        return state

    def _keep(self, sequence: Sequence) -> None:
        """Cache what the sequence holds. A conversation leaves one prefix, not one a turn."""
        length = sequence.computed
        for nearest, common in islice(self._cached.matches(sequence, length), 1):
            # A prefix serves in the place of any shorter one, unless it cannot go back.
            if common == length and (nearest.computed == length or not self._saves_states):
                self._memory.release(sequence)
                return
            if common == nearest.computed and not self._saves_states:
                self._drop(nearest)
        prefix = Prefix(stable=length if sequence.save_points else sequence.last_saved or length)
        prefix.take_over(sequence)
        self._cached.add(prefix, sequence)

    def _evict(self) -> None:
        """Drop a prefix for lack of room. All others that are dropped are no longer needed."""
        self.evictions += 1
        self._drop(self._cached.next_to_evict())

    def _drop(self, prefix: Prefix) -> None:
        self._cached.remove(prefix)
        self._memory.release(prefix)


def _on_behalf_of(sequence: Sequence, operation: Callable[..., None], *arguments: object) -> None:
    try:
        operation(*arguments)
    except EngineDead:
        raise
    except Exception as error:
        raise KvStoreFailed(sequence) from error
