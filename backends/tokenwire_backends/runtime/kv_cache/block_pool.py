"""KV blocks with reference counts, in pools whose capacity may follow the host's free memory."""

from collections.abc import Callable, Iterable, Reversible
from collections.abc import Sequence as Items

from tokenwire_backends.loading import host
from tokenwire_backends.runtime.sizing import Sizes, WindowSizes, affordable_bytes


class BlockPool:
    """The numbers of one pool's blocks.

    Running sequences and cached prefixes refer to blocks. A running sequence also pins its own,
    so any block that is not pinned can be had by evicting prefixes.
    """

    def __init__(
        self, sizes: Sizes | WindowSizes, block_size: int, evict: Callable[[], None]
    ) -> None:
        """`evict` drops one cached prefix, which may or may not free a block."""
        self._evict, self.block_size = evict, block_size
        self.block_bytes = sizes.bytes_per_token * block_size
        self.size = self.capacity = self.blocks_for(sizes.cache_tokens)
        self.assured = self.blocks_for(sizes.assured_tokens or sizes.cache_tokens)
        self._references: dict[int, int] = {}
        self._pins: dict[int, int] = {}
        # These are reused before any block that was never used, whose memory is not yet resident.
        self._freed: list[int] = []

    @property
    def used(self) -> int:
        return len(self._references)

    @property
    def resident(self) -> int:
        return len(self._references) + len(self._freed)

    @property
    def pinned_share(self) -> float:
        return len(self._pins) / self.capacity

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def has_room(self, count: int) -> bool:
        """Return whether this many more blocks can be pinned."""
        return len(self._pins) + count <= self.capacity

    def count_pinned(self, blocks: Iterable[int]) -> int:
        return sum(map(self._pins.__contains__, blocks))

    def allocate(self, count: int) -> list[int]:
        """Return blocks with one reference each. The caller has checked `has_room`."""
        references, freed, blocks = self._references, self._freed, []
        while len(references) + count > self.capacity:
            self._evict()
        for _ in range(count):
            blocks.append(block := freed.pop() if freed else len(references))
            references[block] = 1
        return blocks

    def share(self, blocks: Iterable[int]) -> None:
        _increment(self._references, blocks)

    def release(self, blocks: Reversible[int]) -> None:
        self._freed += _decrement(self._references, blocks)

    def pin(self, blocks: Iterable[int]) -> None:
        _increment(self._pins, blocks)

    def unpin(self, blocks: Reversible[int]) -> None:
        _decrement(self._pins, blocks)


def fit_to_memory(pools: Items[BlockPool]) -> None:
    """Let each pool grow by equally many blocks, as far as the memory that is free now allows.

    A pool keeps what it is assured of, and what it has already used.
    """
    kept = {pool: max(pool.assured, pool.resident) for pool in pools}
    resident_bytes = sum(pool.resident * pool.block_bytes for pool in pools)
    kept_bytes = sum(blocks * pool.block_bytes for pool, blocks in kept.items())
    spare_bytes = max(affordable_bytes(host.free_memory() + resident_bytes) - kept_bytes, 0)
    growth = spare_bytes // sum(pool.block_bytes for pool in pools)
    for pool, blocks in kept.items():
        pool.capacity = min(blocks + growth, pool.size)


def _increment(counts: dict[int, int], blocks: Iterable[int]) -> None:
    for block in blocks:
        counts[block] = counts.get(block, 0) + 1


def _decrement(counts: dict[int, int], blocks: Reversible[int]) -> list[int]:
    """Return the blocks whose count has reached zero, the last of `blocks` first."""
    unused = []
    for block in reversed(blocks):
        if count := counts[block] - 1:
            counts[block] = count
        else:
            del counts[block]
            unused.append(block)
    return unused
