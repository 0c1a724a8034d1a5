"""Build the schema that llguidance enforces, as a graph in which subschemas hold each other.

Each node is a union, an object, an array or scalars. Equal nodes are one, so the graph is finite.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from itertools import permutations

from tokenwire_server.schemas import domains, scalars
from tokenwire_server.schemas.alternatives import Alternative, Expander
from tokenwire_server.schemas.dialects import Json, Subschema
from tokenwire_server.schemas.objects import ObjectMerger
from tokenwire_server.schemas.patterns import Patterns

# llguidance makes a rule for each item that an array may hold.
_MOST_COUNTED_ITEMS = 10_000
_MOST_ARRANGEMENTS, _MOST_ARRANGED_CHARACTERS = 400, 1024
_CHARACTERS_PER_STEP = 64


def build(field: str, schema: Json) -> Subschema:
    """Return the graph's root, for a schema that has been normalized."""
    return _Builder(field, schema).run()


class _Builder:
    def __init__(self, field: str, root: Json) -> None:
        self._field, self._root = field, root
        self._expander, self._regexes = Expander(field, root), Patterns()
        self._unions: dict[Hashable, tuple[list[Json], Json]] = {}
        self._branches: dict[Hashable, list[Json]] = {}
        self._unfinished = deque[tuple[list[Json], Json]]()

    def run(self) -> Subschema:
        root = self._child([self._root])
        while self._unfinished:
            schemas, union = self._unfinished.popleft()
            alternatives = self._expander.alternatives(schemas)
            self._expander.spend(len(alternatives))
            union["anyOf"] = [node for each in alternatives for node in self._nodes(each)]
        return root

    def _child(self, schemas: Iterable[Subschema]) -> Subschema:
        """Return the node for values that satisfy all the schemas. It is filled in later."""
        resolved = list(map(self._expander.resolve, schemas))
        if any(each is False for each in resolved):
            return False
        if not (
            distinct := {id(each): each for each in resolved if isinstance(each, dict) and each}
        ):
            return True
        if (key := tuple(distinct)) not in self._unions:
            self._unions[key] = (list(distinct.values()), {})
            self._unfinished.append(self._unions[key])
        return self._unions[key][1]

    def _nodes(self, alternative: Alternative) -> list[Json]:
        domain, parts = alternative.domain, alternative.parts
        if (key := (domain.key, *map(id, parts))) in self._branches:
            return self._branches[key]
        nodes = self._branches[key] = scalars.merge(self._field, alternative, self._regexes)
        for kind in ("array", "object"):
            if kind not in domain.types:
                continue
            if kind == "array":
                group = self._array(parts, is_listed=domain.values is not None)
            else:
                group = ObjectMerger(parts, self._child, self._expander, self._regexes).merge()
            if domain.values is None:
                nodes += group
            else:
                values = [each for each in domain.values.values() if domains.type_of(each) == kind]
                listed = {"enum": scalars.exact(self._field, values)}
                nodes += (node | listed for node in group)
        self._expander.spend(sum(map(_characters, nodes)) // _CHARACTERS_PER_STEP)
        return nodes

    def _array(self, parts: Sequence[Json], *, is_listed: bool) -> list[Json]:
        least, most = scalars.counts(parts, "Items")
        least = max([least, *(part.get("minContains", 1) for part in parts if "contains" in part)])
        rest = [part["items"] for part in parts if "items" in part]
        if not any("items" in part or "contains" in part for part in parts):
            rest = [part["unevaluatedItems"] for part in parts if "unevaluatedItems" in part]
        length = max((len(part.get("prefixItems", ())) for part in parts), default=0)
        self._expander.spend(length * len(parts))
        prefix = [self._child(_item(part, index) for part in parts) for index in range(length)]
        node: Json = {"type": "array", "items": self._child(rest)}
        is_set = any(part.get("uniqueItems") for part in parts) and not (prefix or is_listed)
        if is_set and (values := self._listed(rest)) is not None:
            most = len(values) if most is None else min(most, len(values))
            node |= _arrangements(values, range(least, most + 1))
        if most is not None and most < least:
            return []
        node |= {"prefixItems": prefix} if prefix else {}
        node |= {"minItems": least} if least else {}
        return [node if most is None or most > _MOST_COUNTED_ITEMS else node | {"maxItems": most}]

    def _listed(self, schemas: Sequence[Subschema]) -> list[object] | None:
        lists = [each.domain.listed() for each in self._expander.alternatives(schemas)]
        if None in lists:
            return None
        return domains.of_values(value for each in lists for value in each or ()).listed()


def _characters(node: Json) -> int:
    """Measure a node's own text. Many nodes may repeat one long name or `enum`."""
    names = [*node.get("properties", ()), *node.get("patternProperties", ())]
    return len(str([names, *map(node.get, ("enum", "pattern", "allOf"))]))


def _item(part: Json, index: int) -> Subschema:
    prefix = part.get("prefixItems", ())
    item: Subschema = prefix[index] if index < len(prefix) else part.get("items", True)
    return item


def _arrangements(values: Sequence[object], sizes: range) -> Json:
    """A grammar has no memory of earlier items, but it can list every array of a few values."""
    if len(str(values)) > _MOST_ARRANGED_CHARACTERS:
        return {}
    total = 0
    for size in sizes:
        if (total := total + math.perm(len(values), size)) > _MOST_ARRANGEMENTS:
            return {}
    return {"enum": [list(each) for size in sizes for each in permutations(values, size)]}
