"""Which blocks a sequence or a cached prefix holds, for each kind of attention layer.

Only full blocks are shared, so nothing is ever written to a block that has two references.
"""

from collections.abc import Iterable

from tokenwire_backends.runtime.kv_cache.block_pool import BlockPool
from tokenwire_backends.runtime.sequence import BlockTable, KvHolder, Sequence
from tokenwire_backends.runtime.sizing import WindowSizes


class FullLayers:
    """Layers that attend to every token. A holder has all the blocks of its `block_table`."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool

    def table(self, holder: KvHolder) -> BlockTable:
        return holder.block_table

    def held(self, holder: KvHolder) -> BlockTable:
        return holder.block_table

    def outgrown(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Return the sequences that have ids beyond their table."""
        size = self.pool.block_size
        return [each for each in sequences if len(each.ids) > len(each.block_table) * size]

    def fits(self, source: KvHolder, shared: int, length: int, headroom: int) -> bool:
        """Return whether a sequence of `length` fits, if it shares that many tokens of `source`."""
        pool, first = self.pool, self._first_block(source, shared)
        pinned = pool.count_pinned(self.table(source)[first : shared // pool.block_size])
        needed = self._end_block(first, length) - first - pinned
        return pool.has_room(needed + pool.blocks_for(headroom))

    def share(self, source: KvHolder, target: KvHolder, length: int) -> None:
        """Give an empty holder the blocks that the source's first `length` tokens fill."""
        self.table(target).extend(self.table(source)[: length // self.pool.block_size])
        self.pool.share(self.held(target))

    def missing(self, holder: KvHolder, length: int) -> int:
        """Return how many more blocks the holder needs for `length` tokens."""
        return self.pool.blocks_for(length) - len(holder.block_table)

    def grow(self, holder: KvHolder, count: int) -> list[int]:
        """Add this many blocks to the table, and return them."""
        blocks = self.pool.allocate(count)
        self.table(holder).extend(blocks)
        return blocks

    def shrink(self, sequence: Sequence) -> None:
        """Free the blocks that hold no computed token."""
        table, end = self.table(sequence), self.pool.blocks_for(sequence.computed)
        if end < len(table):
            self._free(table[end:])
            del table[end:]

    def _first_block(self, source: KvHolder, length: int) -> int:
        """Return the first block to hold, if the source's first `length` tokens are computed."""
        return 0

    def _end_block(self, first: int, length: int) -> int:
        return self.pool.blocks_for(length)

    def _free(self, blocks: BlockTable) -> None:
        self.pool.unpin(blocks)
        self.pool.release(blocks)


class WindowLayers(FullLayers):
    """Layers with a sliding window. A holder has its `window_table` from `window_start` on.

    That is the window, a margin before it, and room for one step's tokens after it. So a long
    prompt needs as many blocks when it is admitted as it ever will.
    """

    def __init__(self, pool: BlockPool, sizes: WindowSizes, batch_tokens: int) -> None:
        super().__init__(pool)
        self._window, self.margin = sizes.window, sizes.margin
        self._max_blocks = pool.blocks_for(sizes.window + sizes.margin + batch_tokens) + 1

    def table(self, holder: KvHolder) -> BlockTable:
        return holder.window_table

    def held(self, holder: KvHolder) -> BlockTable:
        return holder.window_table[holder.window_start :]

    def outgrown(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        size = self.pool.block_size
        return [each for each in sequences if len(each.ids) > len(each.window_table) * size]

    def can_resume(self, source: KvHolder, length: int) -> bool:
        """Return whether the source holds all that the token after its first `length` reads."""
        return self._oldest_block(length) >= source.window_start

    def share(self, source: KvHolder, target: KvHolder, length: int) -> None:
        target.window_start = self._first_block(source, length)
        super().share(source, target, length)

    def missing(self, holder: KvHolder, length: int) -> int:
        return self._end_block(holder.window_start, length) - len(holder.window_table)

    def slide(self, sequence: Sequence) -> None:
        """Free the blocks that lie before the margin. Their numbers stay in the table."""
        first = self._first_block(sequence, sequence.computed)
        if first > sequence.window_start:
            self._free(sequence.window_table[sequence.window_start : first])
            sequence.window_start = first

    def _oldest_block(self, position: int) -> int:
        """Return the block of the oldest token that the one at `position` attends to."""
        return max(position - self._window + 1, 0) // self.pool.block_size

    def _first_block(self, source: KvHolder, length: int) -> int:
        return max(self._oldest_block(length - self.margin), source.window_start)

    def _end_block(self, first: int, length: int) -> int:
        return min(self.pool.blocks_for(length), first + self._max_blocks)
