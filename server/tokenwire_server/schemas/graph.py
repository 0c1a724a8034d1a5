"""A schema as a graph of types. Nodes compare by identity, and may hold each other in a cycle."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from tokenwire_server.core.errors import invalid
from tokenwire_server.core.workers import raise_if_cancelled

Scalar: TypeAlias = bool | int | float | str | None


@dataclass(eq=False)
class Union:
    """The values that one place in a schema allows. With no branch, it allows none."""

    branches: "list[Branch]" = field(default_factory=list)


@dataclass(eq=False)
class Constants:
    values: Sequence[Scalar]


@dataclass(eq=False)
class String:
    """The strings in which each of `patterns` is found, and none of `absent_patterns`."""

    min_length: int = 0
    max_length: int | None = None
    patterns: Sequence[str] = ()
    absent_patterns: Sequence[str] = ()
    excluded: Sequence[str] = ()

    @property
    def is_free(self) -> bool:
        rules = (self.min_length, self.patterns, self.absent_patterns, self.excluded)
        return self.max_length is None and not any(rules)


class Bound(NamedTuple):
    value: Decimal
    exclusive: bool


@dataclass(eq=False)
class Number:
    lower: Bound | None = None
    upper: Bound | None = None
    step: Fraction | None = None  # Each value is a multiple of this, which is 1 for any integer.


@dataclass(eq=False)
class Array:
    prefix: list[Union]
    rest: Union
    min_items: int = 0
    max_items: int | None = None
    # A set whose possible items can be listed has a node for each, which may be used once.
    distinct_items: list[Union] | None = None


@dataclass(eq=False)
class Object:
    properties: dict[str, Union]
    required: list[str]  # These are in the order of `properties`.
    others: list[tuple[String, Union]]  # Each pair has keys that are no property, and their values.
    min_properties: int = 0
    max_properties: int | None = None


Branch: TypeAlias = Constants | String | Number | Array | Object
_Node: TypeAlias = Union | Branch


def prune(field: str, root: Union) -> None:
    """Remove each part that no finite value satisfies, or refuse a root that is such a part.

    A grammar would let an answer enter that part, from which there is no way out.
    """
    nodes, parents = list[_Node]([root]), defaultdict[_Node, list[_Node]](list, {root: []})
    for node in nodes:
        for child in _children(node):
            if child not in parents:
                nodes.append(child)
            parents[child].append(node)
    possible, unsure = set[_Node](), nodes.copy()
    while unsure:
        raise_if_cancelled()
        if (node := unsure.pop()) not in possible and _is_possible(node, possible):
            possible.add(node)
            unsure += parents[node]
    if root not in possible:
        raise invalid(field, _why_not(root, possible))
    for node in nodes:
        if isinstance(node, Union):
            node.branches = [each for each in dict.fromkeys(node.branches) if each in possible]
        elif isinstance(node, Object):
            node.properties = {k: each for k, each in node.properties.items() if each in possible}
            node.others = [(keys, each) for keys, each in node.others if each in possible]
        elif isinstance(node, Array):
            items = [*node.prefix, node.rest]
            ends = [index for index, item in enumerate(items) if item not in possible]
            ends += [] if node.max_items is None else [node.max_items]
            node.max_items = min(ends, default=None)
            if node.distinct_items:
                node.distinct_items = [each for each in node.distinct_items if each in possible]


def _children(node: _Node) -> Iterator[_Node]:
    if isinstance(node, Union):
        yield from node.branches
    elif isinstance(node, Array):
        yield from (*node.prefix, node.rest, *(node.distinct_items or ()))
    elif isinstance(node, Object):
        yield from (*node.properties.values(), *(each for _, each in node.others))


def _is_possible(node: _Node, possible: set[_Node]) -> bool:
    if isinstance(node, Union):
        return any(each in possible for each in node.branches)
    if isinstance(node, Object) and node.min_properties > len(node.required):
        is_open = any(each in possible for _, each in node.others)
        named = sum(each in possible for each in node.properties.values())
        if not is_open and named < node.min_properties:
            return False
    return all(child in possible for _, child in _needs(node))


def _needs(node: _Node) -> list[tuple[str, _Node]]:
    """Return a union's branches, or what the smallest value holds, each with its path."""
    if isinstance(node, Union):
        return [("", branch) for branch in node.branches]
    if isinstance(node, Object):
        return [(f"/{name}", node.properties[name]) for name in node.required]
    items = [*node.prefix, node.rest][: node.min_items] if isinstance(node, Array) else []
    return [(f"/{index}", item) for index, item in enumerate(items)]


def _why_not(node: _Node, possible: set[_Node]) -> str:
    path, seen = "", set()
    while unmet := [need for need in _needs(node) if need[1] not in possible]:
        if node in seen:
            return f"can never end: the value at {path} must hold another like it"
        seen.add(node)
        step, node = unmet[0]
        path += step
    return f"no value satisfies it at {path}" if path else "no value satisfies it"
