"""A radix tree over lists of token keys, whose nodes may hold a value."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

_Value = TypeVar("_Value")

# A search yields at most this many values that branch off its keys or go on beyond them, so that
# thousands of prefixes under one system prompt cost it no more than a few do.
_MAX_NEIGHBOURS = 64


@dataclass(eq=False, slots=True)
class Node(Generic[_Value]):
    """The end of a run of keys. Any node but the root has a value, or at least two children."""

    partition: Hashable
    keys: list[int]  # These lead to it from its parent.
    parent: "Node[_Value] | None" = None
    # A child is found by its partition and its first key.
    children: "dict[tuple[Hashable, int], Node[_Value]]" = field(default_factory=dict)
    value: _Value | None = None

    def attach(self, parent: "Node[_Value]") -> None:
        """Become a child of `parent`, in the place of any that starts with the same key."""
        self.parent = parent
        parent.children[self.partition, self.keys[0]] = self


class RadixTree(Generic[_Value]):
    """Lists of different partitions have nothing in common. A node lasts as long as its value."""

    def __init__(self) -> None:
        self._root = Node[_Value](None, [])

    def insert(self, partition: Hashable, keys: list[int], value: _Value) -> Node[_Value]:
        """Put a value at the end of `keys`, which are not empty, and return its node."""
        node, start, common = self._descend(partition, keys, len(keys))
        if (cut := common - start) < len(node.keys):
            lower, node = node, Node(partition, node.keys[:cut])
            assert lower.parent
            node.attach(lower.parent)
            del lower.keys[:cut]
            lower.attach(node)
        if common < len(keys):
            parent, node = node, Node(partition, keys[common:])
            node.attach(parent)
        node.value = value
        return node

    def remove(self, node: Node[_Value]) -> None:
        """Drop a node's value, and the nodes that were there only for its sake."""
        node.value = None
        if node.parent and not node.children:
            del node.parent.children[node.partition, node.keys[0]]
            node = node.parent
        if node.parent and node.value is None and len(node.children) == 1:
            [child] = node.children.values()
            child.keys[:0] = node.keys
            child.attach(node.parent)

    def search(
        self, partition: Hashable, keys: list[int], limit: int
    ) -> Iterator[tuple[_Value, int]]:
        """Yield values and how many keys they have in common with `keys[:limit]`, the most first.

        These are all the values on the path of those keys, and the nearest of the others.
        """
        node, start, common = self._descend(partition, keys, limit)
        neighbours_left, searched = _MAX_NEIGHBOURS, None
        while node.parent:
            if node.value is not None:
                yield node.value, common
            if neighbours_left:
                for value in islice(_values_below(node, searched), neighbours_left):
                    neighbours_left -= 1
                    yield value, common
            searched, node = node, node.parent
            common, start = start, start - len(node.keys)

    def _descend(
        self, partition: Hashable, keys: list[int], limit: int
    ) -> tuple[Node[_Value], int, int]:
        """Return the node in whose keys the match ends, where those start, and where it ends."""
        node, start, end = self._root, 0, 0
        while end < limit and (child := node.children.get((partition, keys[end]))):
            node, start, end = child, end, end + len(child.keys)
            if end > limit or node.keys != keys[start:end]:
                own = keys[start : min(end, limit)]
                return node, start, start + common_prefix(node.keys, own, len(own))
        return node, start, end


def common_prefix(a: list[int], b: list[int], limit: int, *, above: int = 0) -> int:
    """Count how many of their first `limit` keys are equal; 0 unless that is more than `above`."""
    if limit <= above or a[above] != b[above] or a[:above] != b[:above]:
        return 0
    equal = above + 1
    while equal < limit:
        middle = (equal + limit + 1) // 2
        if a[equal:middle] == b[equal:middle]:
            equal = middle
        else:
            limit = middle - 1
    return equal


def _values_below(node: Node[_Value], skipped: Node[_Value] | None) -> Iterator[_Value]:
    """Yield the values of a node's descendants, the newest branches first."""
    levels = [reversed(node.children.values())]
    while levels:
        if not (child := next(levels[-1], None)):
            levels.pop()
        elif child is not skipped:
            if child.value is not None:
                yield child.value
            levels.append(reversed(child.children.values()))
