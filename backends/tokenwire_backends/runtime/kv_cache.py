"""Track which KV blocks and slots each sequence and each cached prefix holds.

A sequence starts from the longest prefix that the cache holds, whether its owner still runs or
not. When it leaves, its blocks stay as a cached prefix until their room is needed. Only full blocks
are shared, so nothing is ever written to a block that has two references.
"""

import logging
import time
from array import array
from collections.abc import Callable, Iterable, Reversible
from itertools import islice

from tokenwire_backends.errors import EngineDead, JobFailed
from tokenwire_backends.loading import host
from tokenwire_backends.runtime import checkpoints
from tokenwire_backends.runtime.prefix_index import Prefix, PrefixIndex, common_prefix
from tokenwire_backends.runtime.runner import KvStore
from tokenwire_backends.runtime.sequence import BlockTable, Sequence
from tokenwire_backends.runtime.sizing import Sizes, affordable_tokens

log = logging.getLogger(__name__)

# A shorter prefix saves less than it costs to share.
_LEAST_PREFIX = 4
# Prefixes share their blocks but not their lists of keys, so those need a bound of their own.
_KEYS_PER_CACHE_TOKEN = 16
_MEMORY_CHECK_SECONDS = 1


class KvStoreFailed(JobFailed):
    """The engine could not copy or truncate a sequence's KV. The sequence must be freed."""

    def __init__(self, sequence: Sequence) -> None:
        super().__init__("its KV cache could not be copied or truncated")
        self.sequence = sequence


class KvCacheManager:
    def __init__(self, store: KvStore, sizes: Sizes, *, prefix_caching: bool) -> None:
        self._store, self._sizes = store, sizes
        self._prefix_caching = prefix_caching
        self._takes_checkpoints = store.drops_old_kv or not store.can_truncate
        self._capacity = self._blocks_for(sizes.cache_tokens)
        self._next_memory_check = 0.0
        self._free_slots = list(reversed(range(sizes.slots + store.spare_slots)))
        self._running: dict[Sequence, None] = {}
        self._cached = PrefixIndex(most_protected=sizes.slots)
        # These count all references to each block in use, and those that running sequences hold.
        self._refs: dict[int, int] = {}
        self._running_refs: dict[int, int] = {}
        # These are reused before any block that was never used, whose memory is not yet resident.
        self._freed_blocks: list[int] = []
        self.evictions = 0  # This many prefixes have been dropped to make room.

    @property
    def use(self) -> float:
        """Return the share of the cache that running sequences hold."""
        return len(self._running_refs) / self._capacity

    @property
    def used_blocks(self) -> int:
        return len(self._refs)

    def follow_memory(self) -> None:
        """Fit a growing cache to the memory that is free now. It keeps what it has already used."""
        sizes, block_size = self._sizes, self._store.block_size
        if not sizes.assured_tokens or (now := time.monotonic()) < self._next_memory_check:
            return
        self._next_memory_check = now + _MEMORY_CHECK_SECONDS
        resident = (len(self._refs) + len(self._freed_blocks)) * block_size
        free_bytes = host.free_memory() + resident * sizes.bytes_per_token
        affordable = min(affordable_tokens(sizes, free_bytes), sizes.cache_tokens)
        self._capacity = self._blocks_for(max(affordable, resident, sizes.assured_tokens))

    def shares_with(self, sequence: Sequence) -> bool:
        """Return whether the sequence may start from a shared prefix.

        An isolated sequence may not, since the fault might lie in that prefix.
        """
        return self._prefix_caching and not sequence.isolated

    def longest_prefix(self, sequence: Sequence) -> int:
        return self._best_source(sequence)[1]

    def allocate(self, sequence: Sequence, *, headroom: int = 0) -> bool:
        """Give a sequence a slot and blocks for all its ids, starting from the longest prefix.

        If that would not leave room for `headroom` more tokens, change nothing and return False.
        """
        source, length = self._best_source(sequence)
        shared = self._shared_blocks(source, length) if source else array("i")
        needed = self._blocks_for(len(sequence.ids)) + self._blocks_for(headroom)
        if not self._can_hold(needed - sum(block in self._running_refs for block in shared)):
            return False
        _add(self._refs, shared)
        _add(self._running_refs, shared)
        self._running[sequence] = None
        sequence.block_table, sequence.computed = shared, length
        self._plan_checkpoints(sequence, source)
        self._take_slot(sequence, source, length)
        self.extend(sequence, len(sequence.ids))
        if source:
            # The source may have been evicted by now, but no forward pass has overwritten it.
            self._copy_partial_block(sequence, source.block_table, sequence.block_table, length)
        return True

    def extend(self, sequence: Sequence, length: int) -> bool:
        """Make room for `length` tokens, evicting cached prefixes. Return False if it cannot."""
        needed = self._blocks_for(length) - len(sequence.block_table)
        if not self._can_hold(needed):
            return False
        for _ in range(needed):
            block = self._new_block()
            self._running_refs[block] = 1
            sequence.block_table.append(block)
        return True

    def extend_all(self, sequences: Iterable[Sequence]) -> bool:
        """Make room for all the ids of each sequence in turn. Return False if one has none."""
        size = self._store.block_size
        short = [each for each in sequences if len(each.ids) > len(each.block_table) * size]
        return all(self.extend(each, len(each.ids)) for each in short)

    def discard_draft(self, sequence: Sequence) -> None:
        """Drop the rejected draft tokens that the last step wrote beyond `computed`."""
        _on_behalf_of(sequence, self._store.truncate, sequence.slot, sequence.computed)
        self._shrink(sequence)

    def take_checkpoints(self, sequence: Sequence) -> None:
        """Cache a copy of the sequence at each planned position that it has reached."""
        while sequence.checkpoints and sequence.checkpoints[0] <= sequence.computed:
            length = sequence.checkpoints.pop(0)
            if not self._can_copy(sequence, length):
                continue
            if checkpoint := self._checkpoint(sequence, length):
                sequence.last_checkpoint = length
                # Under pressure, each recent conversation keeps the one that its next turn needs.
                if not sequence.checkpoints:
                    self._cached.protect(checkpoint)

    def free(self, sequence: Sequence, *, keep_prefix: bool) -> None:
        if keep_prefix:
            self.take_checkpoints(sequence)
        del self._running[sequence]
        self._shrink(sequence)
        _drop(self._running_refs, sequence.block_table)
        keys = sequence.keys[: sequence.computed]
        stable = len(keys) if sequence.checkpoints else sequence.last_checkpoint or len(keys)
        prefix = Prefix(sequence.partition, keys, sequence.slot, sequence.block_table, stable)
        sequence.computed, sequence.block_table = 0, array("i")
        if keep_prefix and self._prefix_caching and len(keys) >= _LEAST_PREFIX:
            self._keep(prefix)
        else:
            self._release(prefix)

    def _keep(self, prefix: Prefix) -> None:
        """Cache `prefix`, so that a conversation leaves one prefix and not one for each turn."""
        runs = self._cached.neighbours(prefix.partition, prefix.keys)
        before, after = (next(run, None) for run in runs)
        if after and self._covers(after, prefix):
            self._release(prefix)
            return
        if before and self._covers(prefix, before):
            self._evict(before)
        self._cached.add(prefix)
        while self._cached.tokens > self._capacity * self._store.block_size * _KEYS_PER_CACHE_TOKEN:
            self._make_room()

    def _plan_checkpoints(self, sequence: Sequence, source: Sequence | Prefix | None) -> None:
        sequence.checkpoints, sequence.last_checkpoint = [], 0
        if not (self._takes_checkpoints and self.shares_with(sequence)):
            return
        runs = self._cached.neighbours(sequence.partition, sequence.keys)
        prompts = [(each.keys, each.stable) for run in runs for each in islice(run, 1)]
        prompts += [
            (other.keys, other.answer_start)
            for other in self._running
            if other is not sequence and other.partition == sequence.partition
        ]
        branch = 0
        for keys, length in prompts:
            limit = min(length, sequence.answer_start)
            branch = common_prefix(keys, sequence.keys, limit, above=branch) or branch
        from_checkpoint = isinstance(source, Prefix) and source.stable == sequence.computed
        cached = sequence.computed if from_checkpoint else 0
        sequence.checkpoints = checkpoints.plan(
            sequence, cached=cached, branch=branch, batch_tokens=self._sizes.batch_tokens
        )

    def _checkpoint(self, sequence: Sequence, length: int) -> Prefix | None:
        """Return a cached copy of the sequence's first `length` tokens, unless there is no room."""
        keys, table = sequence.keys[:length], self._shared_blocks(sequence, length)
        earlier = self._cached.leading_to(sequence.partition, keys)
        if known := next((each for each in earlier if each.computed == length), None):
            self._cached.touch(known)
            return known
        needed = self._blocks_for(length) - len(table)
        if not (self._can_hold(needed) and (self._free_slots or self._cached.tokens)):
            return None
        for prefix in earlier:
            self._cached.unprotect(prefix)
        for prefix in checkpoints.superseded(earlier, length):
            self._evict(prefix)
        if not self._free_slots:
            self._make_room()
        _add(self._refs, table)
        table.extend(self._new_block() for _ in range(needed))
        checkpoint = Prefix(sequence.partition, keys, self._free_slots.pop(), table, length)
        try:
            _on_behalf_of(sequence, self._store.copy, sequence.slot, checkpoint.slot, length)
            self._copy_partial_block(sequence, sequence.block_table, table, length)
        except KvStoreFailed as error:
            log.warning("a checkpoint could not be taken (%s)", type(error.__cause__).__name__)
            self._release(checkpoint)
            return None
        self._cached.add(checkpoint)
        return checkpoint

    def _best_source(self, sequence: Sequence) -> tuple[Sequence | Prefix | None, int]:
        if not self.shares_with(sequence):
            return None, 0
        best: Sequence | Prefix | None = None
        longest = _LEAST_PREFIX - 1
        runs: list[Iterable[Sequence | Prefix]] = [
            *([other] for other in self._running if other.partition == sequence.partition),
            *self._cached.neighbours(sequence.partition, sequence.keys),
        ]
        for run in runs:
            for source in run:
                limit = min(source.computed, sequence.logits_from)
                if not (length := common_prefix(source.keys, sequence.keys, limit, above=longest)):
                    break
                if self._can_copy(source, length):
                    best, longest = source, length
        return best, longest if best else 0

    def _can_copy(self, source: Sequence | Prefix, length: int) -> bool:
        store = self._store
        return length == source.computed or (
            store.can_truncate and length >= store.shortest_prefix(source.slot)
        )

    def _covers(self, long: Prefix, short: Prefix) -> bool:
        if self._takes_checkpoints:
            return long.keys == short.keys
        return long.keys[: short.computed] == short.keys and self._can_copy(long, short.computed)

    def _shared_blocks(self, source: Sequence | Prefix, length: int) -> BlockTable:
        store = self._store
        shares = store.can_truncate or store.shares_blocks
        return source.block_table[: length // store.block_size if shares else 0]

    def _copy_partial_block(
        self, sequence: Sequence, source: BlockTable, target: BlockTable, length: int
    ) -> None:
        index, rest = divmod(length, self._store.block_size)
        if rest:
            _on_behalf_of(sequence, self._store.copy_block, source[index], target[index])

    def _new_block(self) -> int:
        while len(self._refs) == self._capacity:
            self._make_room()
        block = self._freed_blocks.pop() if self._freed_blocks else len(self._refs)
        self._refs[block] = 1
        return block

    def _take_slot(self, sequence: Sequence, source: Sequence | Prefix | None, length: int) -> None:
        """Give the sequence a slot that holds the first `length` tokens of `source`."""
        if isinstance(source, Prefix):
            source.hits += 1
            self._cached.touch(source)
        if not self._free_slots:
            oldest = self._cached.next_to_evict()
            if oldest is source:
                self._cached.remove(oldest)
                self._freed_blocks += _drop(self._refs, oldest.block_table)
                sequence.slot = oldest.slot
                if length < oldest.computed:
                    _on_behalf_of(sequence, self._store.truncate, oldest.slot, length)
                return
            self._make_room()
        sequence.slot = self._free_slots.pop()
        if source:
            _on_behalf_of(sequence, self._store.copy, source.slot, sequence.slot, length)

    def _shrink(self, sequence: Sequence) -> None:
        kept = self._blocks_for(sequence.computed)
        _drop(self._running_refs, sequence.block_table[kept:])
        self._freed_blocks += _drop(self._refs, sequence.block_table[kept:])
        del sequence.block_table[kept:]

    def _make_room(self) -> None:
        self.evictions += 1
        self._evict(self._cached.next_to_evict())

    def _evict(self, prefix: Prefix) -> None:
        self._cached.remove(prefix)
        self._release(prefix)

    def _release(self, prefix: Prefix) -> None:
        self._store.free(prefix.slot)
        self._free_slots.append(prefix.slot)
        self._freed_blocks += _drop(self._refs, prefix.block_table)

    def _can_hold(self, more_blocks: int) -> bool:
        return len(self._running_refs) + more_blocks <= self._capacity

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._store.block_size)


def _on_behalf_of(sequence: Sequence, operation: Callable[..., None], *arguments: int) -> None:
    try:
        operation(*arguments)
    except EngineDead:
        raise
    except Exception as error:
        raise KvStoreFailed(sequence) from error


def _add(refs: dict[int, int], blocks: Iterable[int]) -> None:
    for block in blocks:
        refs[block] = refs.get(block, 0) + 1


def _drop(refs: dict[int, int], blocks: Reversible[int]) -> list[int]:
    """Return the blocks that have lost their last reference, the last of `blocks` first."""
    unused = []
    for block in reversed(blocks):
        refs[block] -= 1
        if not refs[block]:
            del refs[block]
            unused.append(block)
    return unused
