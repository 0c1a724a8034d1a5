"""Build the graph of a normalized schema. Equal nodes are one, so the graph is finite."""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from tokenwire_server.schemas import domains, scalars
from tokenwire_server.schemas.alternatives import Alternative, Expander
from tokenwire_server.schemas.dialects import Json, Subschema
from tokenwire_server.schemas.graph import Array, Branch, Constants, Object, Union
from tokenwire_server.schemas.objects import ObjectMerger
from tokenwire_server.schemas.patterns import Patterns

_CHARACTERS_PER_STEP = 64


class Builder:
    """A breadth-first builder. A union has its branches once its level has been filled."""

    def __init__(self, field: str, schema: Json) -> None:
        self._expander, self._regexes = Expander(field, schema), Patterns()
        # These go by identity, so each holds on to the subschemas of its key.
        self._unions: dict[Hashable, tuple[list[Subschema], Union]] = {}
        self._branches: dict[Hashable, list[Branch]] = {}
        self._unfilled = deque[tuple[list[Subschema], Union]]()
        self.root = self._union([schema])

    def fill_level(self) -> bool:
        """Fill the unions that are known so far, and tell whether that has made more."""
        for _ in range(len(self._unfilled)):
            schemas, union = self._unfilled.popleft()
            alternatives = self._expander.alternatives(schemas)
            self._expander.spend(len(alternatives))
            union.branches = [branch for each in alternatives for branch in self._by_type(each)]
        return bool(self._unfilled)

    def _union(self, schemas: Iterable[Subschema]) -> Union:
        """Return the node for values that satisfy all the schemas."""
        resolved = map(self._expander.resolve, schemas)
        distinct = {id(each): each for each in resolved if each not in (True, {})}
        if (key := tuple(distinct)) not in self._unions:
            self._unions[key] = (list(distinct.values()), Union())
            self._unfilled.append(self._unions[key])
        return self._unions[key][1]

    def _by_type(self, alternative: Alternative) -> list[Branch]:
        domain, parts = alternative.domain, alternative.parts
        if (key := (domain.key, alternative.lists_keys, *map(id, parts))) in self._branches:
            return self._branches[key]
        branches = self._branches[key] = scalars.merge(alternative, self._regexes)
        for kind, merge in (("array", self._array), ("object", self._object)):
            if domain.values is None:
                branches += merge(alternative) if kind in domain.types else []
                continue
            for value in domain.values.values():
                if domains.type_of(value) == kind:
                    branches += merge(alternative._replace(parts=(_only(value), *parts)))
        self._expander.spend(sum(map(_characters, branches)) // _CHARACTERS_PER_STEP)
        return branches

    def _object(self, alternative: Alternative) -> list[Branch]:
        return ObjectMerger(alternative, self._union, self._expander, self._regexes).merge()

    def _array(self, alternative: Alternative) -> list[Branch]:
        parts = alternative.parts
        least, most = scalars.counts(parts, "Items")
        least = max([least, *(part.get("minContains", 1) for part in parts if "contains" in part)])
        rest = [part["items"] for part in parts if "items" in part]
        if not any("items" in part or "contains" in part for part in parts):
            rest = [part["unevaluatedItems"] for part in parts if "unevaluatedItems" in part]
        length = max((len(part.get("prefixItems", ())) for part in parts), default=0)
        self._expander.spend(length * len(parts))
        prefix = [self._union(_item(part, index) for part in parts) for index in range(length)]
        array = Array(prefix, self._union(rest), least, most)
        is_set = not prefix and any(part.get("uniqueItems") for part in parts)
        if is_set and (values := self._listed(rest)) is not None:
            array.distinct_items = [self._union([{"const": each}, *rest]) for each in values]
            most = len(values) if most is None else min(most, len(values))
        return [array] if most is None or least <= most else []

    def _listed(self, schemas: Sequence[Subschema]) -> list[object] | None:
        lists = [each.domain.listed() for each in self._expander.alternatives(schemas)]
        if None in lists:
            return None
        return domains.of_values(value for each in lists for value in each or ()).listed()


def _only(value: list[Any] | Json) -> Json:
    """Return the keywords that allow exactly this array or object."""
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"prefixItems": items, "items": False, "minItems": len(value)}
    properties = {name: {"const": each} for name, each in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def _characters(branch: Branch) -> int:
    """Measure a node's own text. Many nodes may repeat one long name, constant or pattern."""
    if isinstance(branch, Object):
        return sum(map(len, branch.properties)) + sum(_characters(k) for k, _ in branch.others)
    if isinstance(branch, Array):
        return 0
    return len(str(branch.values if isinstance(branch, Constants) else branch))


def _item(part: Json, index: int) -> Subschema:
    prefix = part.get("prefixItems", ())
    item: Subschema = prefix[index] if index < len(prefix) else part.get("items", True)
    return item
