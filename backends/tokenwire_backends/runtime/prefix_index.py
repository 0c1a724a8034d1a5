"""Find the cached prefix that has the most in common with a prompt."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from tokenwire_backends.runtime.sequence import BlockTable, Partition


@dataclass(eq=False, slots=True)
class Prefix:
    """The KV that a sequence left behind. Its fields are named as those of `Sequence`."""

    partition: Partition
    keys: list[int]
    slot: int
    block_table: BlockTable
    # The next prompt of its conversation will start with this many of its keys, if not with all.
    stable: int
    hits: int = 0

    @property
    def is_checkpoint(self) -> bool:
        return self.stable == len(self.keys)

    @property
    def computed(self) -> int:
        return len(self.keys)


class PrefixIndex:
    """The cached prefixes in lexicographic order, where a prompt's neighbours match it best."""

    def __init__(self, most_protected: int) -> None:
        self._sorted: list[Prefix] = []
        self._by_use: dict[Prefix, None] = {}  # The least recently used comes first.
        self._protected: deque[Prefix] = deque(maxlen=most_protected)
        self.tokens = 0

    def add(self, prefix: Prefix) -> None:
        insort(self._sorted, prefix, key=_order)
        self._by_use[prefix] = None
        self.tokens += prefix.computed

    def remove(self, prefix: Prefix) -> None:
        first = bisect_left(self._sorted, _order(prefix), key=_order)
        del self._sorted[self._sorted.index(prefix, first)], self._by_use[prefix]
        self.unprotect(prefix)
        self.tokens -= prefix.computed

    def touch(self, prefix: Prefix) -> None:
        self._by_use[prefix] = self._by_use.pop(prefix)

    def protect(self, prefix: Prefix) -> None:
        """Have a prefix evicted last, until enough later ones are protected in its place."""
        self.unprotect(prefix)
        self._protected.append(prefix)

    def unprotect(self, prefix: Prefix) -> None:
        if prefix in self._protected:
            self._protected.remove(prefix)

    def next_to_evict(self) -> Prefix:
        unprotected = (prefix for prefix in self._by_use if prefix not in self._protected)
        return next(unprotected, None) or self._protected[0]

    def leading_to(self, partition: Partition, keys: list[int]) -> list[Prefix]:
        """Return the prefixes whose stable keys are the start of `keys`."""
        return [
            prefix
            for prefix in self._by_use
            if prefix.partition == partition
            and common_prefix(
                prefix.keys, keys, min(prefix.stable, len(keys)), above=prefix.stable - 1
            )
        ]

    def neighbours(self, partition: Partition, keys: list[int]) -> list[Iterator[Prefix]]:
        """Return the prefixes before `keys` and those after. Each run matches less as it goes."""

        def walk(places: range) -> Iterator[Prefix]:
            for place in places:
                if self._sorted[place].partition != partition:
                    return
                yield self._sorted[place]

        middle = bisect_left(self._sorted, (partition, keys), key=_order)
        return [walk(range(middle - 1, -1, -1)), walk(range(middle, len(self._sorted)))]


def common_prefix(a: list[int], b: list[int], limit: int, *, above: int) -> int:
    """Count how many of their first `limit` keys are equal; 0 unless that is more than `above`."""
    if limit <= above or a[above] != b[above] or a[:above] != b[:above]:
        return 0
    return above + bisect_left(
        range(above, limit), True, key=lambda i: a[above : i + 1] != b[above : i + 1]
    )


def _order(prefix: Prefix) -> tuple[Partition, list[int]]:
    return prefix.partition, prefix.keys
