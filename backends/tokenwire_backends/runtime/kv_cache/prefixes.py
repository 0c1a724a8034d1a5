"""The cached prefixes: which of them match a prompt, and which is evicted next."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from tokenwire_backends.runtime.kv_cache.radix_tree import Node, RadixTree
from tokenwire_backends.runtime.sequence import KvHolder, Sequence


@dataclass(eq=False, slots=True)
class Prefix(KvHolder):
    """All that a sequence needs to go on from some tokens: their blocks, and a slot."""

    # The next prompt of its conversation will start with this many of its tokens, if not with all.
    stable: int
    hits: int = 0

    @property
    def is_stable(self) -> bool:
        return self.stable == self.computed


class PrefixCache:
    def __init__(self, max_protected: int) -> None:
        self._tree = RadixTree[Prefix]()
        self._nodes = OrderedDict[Prefix, Node[Prefix]]()  # The least recently used comes first.
        self._protected: deque[Prefix] = deque(maxlen=max_protected)

    def __len__(self) -> int:
        return len(self._nodes)

    def matches(self, sequence: Sequence, limit: int) -> Iterator[tuple[Prefix, int]]:
        """Yield prefixes and how many of the first `limit` tokens they share, the most first."""
        return self._tree.search(sequence.partition, sequence.keys, limit)

    def add(self, prefix: Prefix, sequence: Sequence) -> None:
        """Cache a prefix of the sequence. No other has the same tokens."""
        keys = sequence.keys[: prefix.computed]
        self._nodes[prefix] = self._tree.insert(sequence.partition, keys, prefix)

    def remove(self, prefix: Prefix) -> None:
        self._tree.remove(self._nodes.pop(prefix))
        self.unprotect(prefix)

    def touch(self, prefix: Prefix) -> None:
        self._nodes.move_to_end(prefix)

    def protect(self, prefix: Prefix) -> None:
        """Have a prefix evicted last, until enough later ones are protected in its place."""
        self.unprotect(prefix)
        self._protected.append(prefix)

    def unprotect(self, prefix: Prefix) -> None:
        if prefix in self._protected:
            self._protected.remove(prefix)

    def next_to_evict(self) -> Prefix:
        unprotected = (prefix for prefix in self._nodes if prefix not in self._protected)
        return next(unprotected, None) or self._protected[0]
