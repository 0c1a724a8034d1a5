"""An engine's KV memory as one thing: its slots, and the blocks of each kind of layer."""

from collections.abc import Callable, Iterable

from tokenwire_backends.runtime.kv_cache.block_pool import BlockPool
from tokenwire_backends.runtime.kv_cache.layers import FullLayers, WindowLayers
from tokenwire_backends.runtime.kv_cache.slots import Stop, slots_of
from tokenwire_backends.runtime.runner import KvStore
from tokenwire_backends.runtime.sequence import NO_SLOT, KvHolder, Sequence
from tokenwire_backends.runtime.sizing import Sizes


class KvMemory:
    def __init__(self, store: KvStore, sizes: Sizes, evict: Callable[[], None]) -> None:
        """`evict` releases one cached prefix. It is called until a pool or the slots have room."""
        self._store, self._evict = store, evict
        self.slots = slots_of(store, sizes.slots)
        self._layers, self._window = [FullLayers(BlockPool(sizes, store.block_size, evict))], None
        if sliding := sizes.sliding:
            pool = BlockPool(sliding, store.block_size, evict)
            self._window = WindowLayers(pool, sliding, sizes.batch_tokens)
            self._layers.append(self._window)
        self.pools = [layers.pool for layers in self._layers]
        # Whatever holds some tokens can otherwise be resumed after any of them.
        self.needs_saved_states = self.slots.needs_saved_states or bool(sliding)

    def can_resume(self, source: KvHolder, length: int) -> bool:
        """Return whether a sequence can go on from the source's first `length` tokens."""
        in_window = not self._window or self._window.can_resume(source, length)
        return in_window and self.slots.can_resume(source, length)

    def chunk_ends(self, awaited: list[Stop], save_points: list[Stop]) -> list[Stop]:
        """Return where steps must end, so that each stop can still be resumed when it is wanted."""
        ends = self.slots.chunk_ends(awaited + save_points)
        if self._window:  # States are saved before the window slides, but followers start after.
            margin = self._window.margin
            ends += [(each, min(end + margin, len(each.ids))) for each, end in awaited]
        return ends

    def fits(self, source: KvHolder, length: int, total: int, headroom: int = 0) -> bool:
        """Return whether there is room for `total` tokens, the first `length` from the source."""
        shared = length if self.slots.shares_blocks else 0
        return all(layers.fits(source, shared, total, headroom) for layers in self._layers)

    def fork(self, source: KvHolder, target: KvHolder, consume: bool = False) -> None:
        """Give the target its `computed` tokens from the source. If that fails, it holds nothing.

        With `consume`, the target takes the source's own slot, and the source is released.
        """
        length = target.computed
        try:
            for layers in self._layers:
                layers.share(source, target, length if self.slots.shares_blocks else 0)
            if consume:
                target.slot, source.slot = source.slot, NO_SLOT
                self.release(source)
                if length < source.computed:
                    self.slots.truncate(target)
            else:
                if self.slots.are_full:
                    self._evict()
                self.slots.copy(source, target)
            for layers in self._layers:
                layers.grow(target, layers.missing(target, length))
            # The source may have been released by now, but no forward pass has overwritten it.
            self._copy_partial_block(source, target)
        except Exception:
            self.release(target)
            raise

    def pin(self, sequence: Sequence) -> None:
        for layers in self._layers:
            layers.pool.pin(layers.held(sequence))

    def unpin(self, sequence: Sequence) -> None:
        """Leave a sequence that stops only the blocks of its computed tokens."""
        for layers in self._layers:
            layers.shrink(sequence)
            layers.pool.unpin(layers.held(sequence))

    def outgrown(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Return the sequences that have ids beyond a table. The last table is never the longer."""
        return self._layers[-1].outgrown(sequences)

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

    def truncate(self, sequence: Sequence) -> None:
        """Drop all that lies beyond the sequence's computed tokens."""
        self.slots.truncate(sequence)
        for layers in self._layers:
            layers.shrink(sequence)

    def release(self, holder: KvHolder) -> None:
        self.slots.release(holder)
        for layers in self._layers:
            layers.pool.release(layers.held(holder))

    def _copy_partial_block(self, source: KvHolder, target: KvHolder) -> None:
        index, rest = divmod(target.computed, self._store.block_size)
        if rest:
            full, *windowed = (
                (layers.table(source)[index], layers.table(target)[index])
                for layers in self._layers
            )
            self._store.copy_block(*full, *windowed)
