"""Give each sequence its KV memory, starting from the longest prefix that the cache holds.

That prefix may be cached, or belong to a sequence that still runs. When a sequence leaves, what it
holds stays as a cached prefix until its room is needed.
"""

import logging
import time
from collections.abc import Iterable
from itertools import islice

from tokenwire_backends.errors import EngineDead, JobFailed
from tokenwire_backends.runtime.kv_cache import saved_states
from tokenwire_backends.runtime.kv_cache.block_pool import BlockPool, fit_to_memory
from tokenwire_backends.runtime.kv_cache.layers import FullLayers, WindowLayers
from tokenwire_backends.runtime.kv_cache.prefixes import Prefix, PrefixCache
from tokenwire_backends.runtime.kv_cache.radix_tree import common_prefix
from tokenwire_backends.runtime.kv_cache.slots import Stop, slots_of
from tokenwire_backends.runtime.runner import KvStore
from tokenwire_backends.runtime.sequence import NO_SLOT, KvHolder, Sequence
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
        self._store, self._sizes, self._prefix_caching = store, sizes, prefix_caching
        self._slots = slots_of(store, sizes.slots)
        pool = BlockPool(sizes, store.block_size, self._evict)
        self._layers, self._window = [FullLayers(pool)], None
        if sliding := sizes.sliding:
            pool = BlockPool(sliding, store.block_size, self._evict)
            self._window = WindowLayers(pool, sliding, sizes.batch_tokens)
            self._layers.append(self._window)
        self._saves_states = self._slots.needs_saved_states or bool(sliding)
        self._running: dict[Sequence, None] = {}
        self._cached = PrefixCache(max_protected=sizes.slots)
        self._next_memory_check = 0.0
        self.evictions = 0  # This many prefixes have been dropped to make room.

    @property
    def pools(self) -> list[BlockPool]:
        return [layers.pool for layers in self._layers]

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
        if not self._fits(source, length, len(sequence.ids), headroom):
            return False
        sequence.computed = length
        sequence.save_points, sequence.last_saved = self._plan_saves(sequence, source), 0
        if isinstance(source, Prefix):
            source.hits += 1
            self._cached.touch(source)
        self._fork(source, sequence, sequence)
        self._running[sequence] = None
        for layers in self._layers:
            layers.pool.pin(layers.held(sequence))
        return self.extend(sequence, len(sequence.ids))

    def extend(self, sequence: Sequence, length: int) -> bool:
        """Make room for `length` tokens, evicting cached prefixes. Return False if it cannot.

        Layers with a window get room for at least one step, and free what has left the window.
        """
        if self._window:
            self._window.slide(sequence)
        for layers in self._layers:
            if (count := layers.missing(sequence, length)) > 0:
                if not layers.pool.has_room(count):
                    return False
                layers.pool.pin(layers.grow(sequence, count))
        return True

    def extend_all(self, sequences: Iterable[Sequence]) -> bool:
        """Make room for the ids of each sequence in turn. Return False if one has none."""
        # The last table is never longer than the first.
        outgrown = self._layers[-1].outgrown(sequences)
        return all(self.extend(each, len(each.ids)) for each in outgrown)

    def discard_draft(self, sequence: Sequence) -> None:
        """Drop the rejected draft tokens that the last step wrote beyond `computed`."""
        try:
            self._slots.truncate(sequence)
        except EngineDead:
            raise
        except Exception as error:
            raise KvStoreFailed(sequence) from error
        for layers in self._layers:
            layers.shrink(sequence)

    def chunk_ends(self, awaited: list[Stop]) -> dict[Sequence, int]:
        """Return where prefill chunks must end, for `awaited` prefixes and for saved states."""
        if not self._saves_states:
            return {}
        saves = [(each, point) for each in self._running for point in each.save_points]
        ends = self._slots.chunk_ends(awaited + saves)
        if self._window:  # States are saved before the window slides, but followers start after.
            margin = self._window.margin
            ends += [(each, min(end + margin, len(each.ids))) for each, end in awaited]
        return dict(sorted(ends, key=lambda stop: -stop[1]))

    def save_states(self, sequence: Sequence) -> None:
        """Cache a copy of the sequence at each of its save points that it has reached."""
        while sequence.save_points and sequence.save_points[0] <= sequence.computed:
            length = sequence.save_points.pop(0)
            if self._can_resume(sequence, length) and (state := self._save(sequence, length)):
                sequence.last_saved = length
                # Under pressure, each recent conversation keeps the one that its next turn needs.
                if not sequence.save_points:
                    self._cached.protect(state)

    def free(self, sequence: Sequence, *, keep_prefix: bool) -> None:
        if keep_prefix:
            self.save_states(sequence)
        del self._running[sequence]
        for layers in self._layers:
            layers.shrink(sequence)
            layers.pool.unpin(layers.held(sequence))
        if keep_prefix and self._prefix_caching and sequence.computed >= _MIN_PREFIX:
            self._keep(sequence)
        else:
            self._release(sequence)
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
                if length and self._can_resume(other, length):
                    best, longest = other, length
        for prefix, length in self._cached.matches(sequence, sequence.logits_from):
            if length <= longest:
                break
            if self._can_resume(prefix, length):
                return prefix, length
        return best, 0 if best is _NOTHING else longest

    def _can_resume(self, source: KvHolder, length: int) -> bool:
        in_window = not self._window or self._window.can_resume(source, length)
        return in_window and self._slots.can_resume(source, length)

    def _fits(self, source: KvHolder, length: int, total: int, headroom: int = 0) -> bool:
        """Return whether there is room for `total` tokens, the first `length` from the source."""
        shared = length * self._slots.shares_blocks
        return all(layers.fits(source, shared, total, headroom) for layers in self._layers)

    def _fork(self, source: KvHolder, target: KvHolder, sequence: Sequence) -> None:
        """Give the target its `computed` tokens from the source, on behalf of `sequence`."""
        try:
            for layers in self._layers:
                layers.share(source, target, target.computed * self._slots.shares_blocks)
            self._take_slot(source, target)
            for layers in self._layers:
                layers.grow(target, layers.missing(target, target.computed))
            # The source may have been evicted by now, but no forward pass has overwritten it.
            self._copy_partial_block(source, target)
        except EngineDead:
            raise
        except Exception as error:
            self._release(target)
            raise KvStoreFailed(sequence) from error

    def _take_slot(self, source: KvHolder, target: KvHolder) -> None:
        """Copy the source's slot, or take it over if it would be evicted for that copy."""
        if self._slots.are_full and (oldest := self._cached.next_to_evict()) is source:
            target.slot, oldest.slot = oldest.slot, NO_SLOT
            self._drop(oldest)
            if target.computed < source.computed:
                self._slots.truncate(target)
            return
        if self._slots.are_full:
            self._evict()
        self._slots.copy(source, target)

    def _copy_partial_block(self, source: KvHolder, target: KvHolder) -> None:
        index, rest = divmod(target.computed, self._store.block_size)
        if rest:
            full, *windowed = (
                (e.table(source)[index], e.table(target)[index]) for e in self._layers
            )
            self._store.copy_block(*full, *windowed)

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
        """Return a cached copy of the sequence's first `length` tokens, unless there is no room."""
        earlier = []
        for prefix, common in self._cached.matches(sequence, length):
            if common == prefix.computed == length:
                self._cached.touch(prefix)
                return prefix
            if common >= prefix.stable:
                earlier.append(prefix)
        has_slot = self._cached or not self._slots.are_full
        if not (has_slot and self._fits(sequence, length, length)):
            return None
        for prefix in earlier:
            self._cached.unprotect(prefix)
        for prefix in saved_states.superseded(earlier, length):
            self._drop(prefix)
        try:
            self._fork(sequence, state := Prefix(computed=length, stable=length), sequence)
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
                self._release(sequence)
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
        self._release(prefix)

    def _release(self, holder: KvHolder) -> None:
        self._slots.release(holder)
        for layers in self._layers:
            layers.pool.release(layers.held(holder))
