"""What `type`, `const` and `enum` allow, in a form that can be intersected and complemented."""

import json
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tokenwire_server.schemas.dialects import TYPES, Json

KEYWORDS = frozenset({"type", "const", "enum"})

_Key: TypeAlias = tuple[str, Hashable]  # It starts with the value's type.

_TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def type_of(value: Any) -> str:
    """The types are disjoint here, so `number` stands for the numbers that are not integers."""
    return _TYPE_NAMES.get(type(value)) or ("number" if value % 1 else "integer")


@dataclass(frozen=True, slots=True)
class Domain:
    """The set of JSON values that a schema allows. An empty one is false."""

    types: frozenset[str] = frozenset(TYPES)
    values: Mapping[_Key, Any] | None = None  # If it is set, there are no others.
    excluded: Mapping[_Key, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.types)

    def __and__(self, other: "Domain") -> "Domain":
        if self is ANY or other is ANY:
            return other if self is ANY else self
        types, excluded = self.types & other.types, {**self.excluded, **other.excluded}
        listed = sorted((d.values for d in (self, other) if d.values is not None), key=len)
        if not listed:
            return Domain(types, None, excluded)
        shared = (k for k in listed[0] if k[0] in types and k in listed[-1] and k not in excluded)
        values = {key: listed[0][key] for key in shared}
        return Domain(frozenset(kind for kind, _ in values), values)

    def __invert__(self) -> "Domain":
        """Return the complement of a domain that excludes no single values."""
        if self.values is None:
            return Domain(ANY.types - self.types)
        return Domain(ANY.types - (self.types & {"null"}), None, self.values)

    @property
    def size(self) -> int:
        return len(self.values or ()) + len(self.excluded)

    @property
    def key(self) -> Hashable:
        return self.types, self.values and tuple(self.values), tuple(self.excluded)

    def listed(self) -> list[Any] | None:
        """Return every value, if there are only so many."""
        if self.values is not None:
            return list(self.values.values())
        if not self.types <= {"null", "boolean"}:
            return None
        return (of_values([None, True, False]) & self).listed()


ANY, EMPTY = Domain(), Domain(frozenset())


def of_values(values: Iterable[Any]) -> Domain:
    keyed = {_key(value): value for value in values}
    return Domain(frozenset(map(type_of, keyed.values())), keyed)


def of_keywords(node: Json) -> Domain:
    domain = ANY
    if types := node.get("type"):
        domain = Domain(frozenset([*types, "integer"] if "number" in types else types))
    if "enum" in node:
        domain &= of_values(node["enum"])
    return domain & of_values([node["const"]]) if "const" in node else domain


def _key(value: Any) -> _Key:
    """To Python, unlike to JSON, `True` equals 1."""
    is_nested = isinstance(value, dict | list)
    return type_of(value), json.dumps(value, sort_keys=True) if is_nested else value
