"""Merge an alternative's keywords for objects into ones that llguidance has."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, combinations
from typing import Any, TypeAlias

from tokenwire_server.schemas import domains, patterns, scalars
from tokenwire_server.schemas.alternatives import Expander
from tokenwire_server.schemas.dialects import Json, Subschema

_Rules: TypeAlias = dict[str, list[Subschema]]  # A key that matches must satisfy all of these.

_MOST_COMBINATIONS = 16


class ObjectMerger:
    """`child` turns all the schemas that one value must satisfy into a single one."""

    def __init__(
        self,
        parts: Sequence[Json],
        child: Callable[[Iterable[Subschema]], Subschema],
        expander: Expander,
        regexes: patterns.Patterns,
    ) -> None:
        self._parts, self._child, self._expander, self._regexes = parts, child, expander, regexes
        self._additional = self._gather("additionalProperties")
        # A key is evaluated if any part names it, or has a rule for all other keys.
        unevaluated = self._gather("unevaluatedProperties")
        is_clear = len(unevaluated) == 1 or all(each is False for each in unevaluated)
        self._unevaluated = unevaluated if is_clear and not self._additional else []

    def merge(self) -> list[Json]:
        """Return the branches of a union."""
        required = list(dict.fromkeys(name for each in self._gather("required") for name in each))
        names = [name for each in self._gather("properties") for name in each]
        listed, key_pattern = self._allowed_keys()
        names = list(dict.fromkeys([*names, *(listed or ()), *required]))
        self._expander.spend(len(names) * len(self._parts))
        properties = {name: self._child(self._schemas_of(name)) for name in names}
        if listed is not None:
            properties |= dict.fromkeys(properties.keys() - listed, False)
            others: Json = {"additionalProperties": False}
        else:
            for name in names if key_pattern else ():
                if self._regexes.matching([key_pattern], name) == frozenset():
                    properties[name] = False
            others = self._other_keys(key_pattern, names)
        node = {"type": "object", "properties": properties, "required": required} | others
        return _counted(node, *scalars.counts(self._parts, "Properties"))

    def _gather(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self._parts if keyword in part]

    def _schemas_of(self, name: str) -> list[Subschema]:
        schemas: list[Subschema] = []
        for part in self._parts:
            own = [part["properties"][name]] if name in part.get("properties", ()) else []
            if by_pattern := part.get("patternProperties"):
                matches = self._regexes.matching(list(by_pattern), name)
                members = list(by_pattern.values())
                own += [True] if matches is None else [members[n] for n in sorted(matches)]
            if not own and "additionalProperties" in part:
                own = [part["additionalProperties"]]
            schemas += own
        return schemas or [*self._unevaluated]

    def _allowed_keys(self) -> tuple[list[str] | None, str]:
        """Return what `propertyNames` allows, as a list if there is one, and else as a pattern."""
        if not (schemas := self._gather("propertyNames")):
            return None, ""
        strings, branches = domains.of_keywords({"type": ["string"]}), []
        listed: list[str] = []
        for alternative in self._expander.alternatives(schemas):
            if (values := (alternative.domain & strings).listed()) is not None:
                listed += values
                continue
            needs = scalars.string_patterns(alternative)
            least, most = scalars.counts(alternative.parts, "Length")
            if least or most is not None:
                needs.append(rf"^[\s\S]{{{least},{'' if most is None else most}}}$")
            if not needs:
                return None, ""
            branches.append(patterns.all_of(needs))
        if not branches:
            return listed, ""
        return None, patterns.any_of([*branches, *map(patterns.exactly, listed)])

    def _other_keys(self, key_pattern: str, names: Sequence[str]) -> Json:
        """llguidance wants patterns that no key matches two of."""
        rest: list[Subschema] = [*self._additional, *self._unevaluated]
        rules: _Rules = {}
        for part in self._parts:
            if part.get("additionalProperties") is False and "patternProperties" not in part:
                return {"additionalProperties": False}
            for pattern, schema in part.get("patternProperties", {}).items():
                rules.setdefault(pattern, []).append(schema)
        regexes, given = self._regexes, list(rules)
        if key_pattern and not (rules or names):
            return self._by_pattern({regexes.single(key_pattern): rest}, [False])
        # It would also intersect a named property with a pattern's schema, which may be recursive.
        named = [name for name in names if key_pattern or (rules and regexes.matching(given, name))]
        if key_pattern or named:
            keys = key_pattern or patterns.any_of(given)
            keys = patterns.all_of([keys, patterns.none_of(named)]) if named else keys
            if regions := self._regions(rules, keys):
                regions = {regex: schemas or rest for regex, schemas in regions.items()}
                return self._by_pattern(regions, [False] if key_pattern else rest)
        if len(rules) < 2 or not regexes.overlap(given):
            return self._by_pattern({regexes.single(p): each for p, each in rules.items()}, rest)
        if regions := self._regions(rules, patterns.any_of(given)):
            return self._by_pattern(regions, rest)
        either = {"anyOf": [schema for each in rules.values() for schema in each]}
        return self._by_pattern({patterns.any_of(list(map(regexes.single, given))): [either]}, rest)

    def _regions(self, rules: _Rules, keys: str) -> _Rules:
        """Divide the keys by which patterns they match, unless that takes too much."""
        schemas, regions = list(rules.values()), self._regexes.partition(list(rules), within=keys)
        return {
            regex: [schema for index in sorted(matches) for schema in schemas[index]]
            for matches, regex in regions.items()
        }

    def _by_pattern(self, rules: _Rules, rest: list[Subschema]) -> Json:
        by_pattern = {regex: self._child(schemas) for regex, schemas in rules.items()}
        others = {"additionalProperties": self._child(rest)}
        return {"patternProperties": by_pattern} | others if by_pattern else others


def _counted(node: Json, least: int, most: int | None) -> list[Json]:
    """Beside optional properties, llguidance counts only up to one, in an object that is closed."""
    required, properties = node["required"], node["properties"]
    optional = [k for k, value in properties.items() if value is not False and k not in required]
    is_closed = node["additionalProperties"] is False and "patternProperties" not in node
    if most is not None and most < max(least, len(required)):
        return []
    if is_closed and most is not None and most >= len(required) + len(optional):
        most = None
    missing, room = least - len(required), None if most is None else most - len(required)
    bounds = {"minProperties": least} if missing > 0 else {}
    bounds |= {} if most is None else {"maxProperties": most}
    none_optional = node | {"properties": properties | dict.fromkeys(optional, False)} | bounds
    if not (bounds and optional) or room == 0:
        return [none_optional if bounds else node]
    if is_closed and missing <= 1 and room in (None, 1):
        return [node | bounds]
    # Each branch requires enough of the optional ones, or as many as there is room for.
    sizes = range(max(missing, 0), min(missing if room is None else room, len(optional)) + 1)
    totals = accumulate(math.comb(len(optional), size) for size in sizes)
    if any(total > _MOST_COMBINATIONS for total in totals):
        return [node]
    branches = [] if is_closed else [none_optional]
    for chosen in (each for size in sizes for each in combinations(optional, size)):
        branch = node | {"required": [*required, *chosen]}
        if room is not None:
            left_out = dict.fromkeys(set(optional).difference(chosen), False)
            branch |= {"properties": properties | left_out} | bounds
        branches.append(branch)
    return branches
