"""Merge an alternative's keywords for objects."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tokenwire_server.schemas import domains, patterns, scalars
from tokenwire_server.schemas.alternatives import Alternative, Expander
from tokenwire_server.schemas.dialects import Json, Subschema
from tokenwire_server.schemas.graph import Branch, Constants, Object, String, Union

_STRINGS = domains.of_keywords({"type": ["string"]})
_OPENING_KEYWORDS = ("additionalProperties", "unevaluatedProperties", "propertyNames")


class ObjectMerger:
    """`union` turns all the schemas that one value must satisfy into a single node."""

    def __init__(
        self,
        alternative: Alternative,
        union: Callable[[Iterable[Subschema]], Union],
        expander: Expander,
        regexes: patterns.Patterns,
    ) -> None:
        self._parts, self._lists_keys = alternative.parts, alternative.lists_keys
        self._union, self._expander, self._regexes = union, expander, regexes
        # A key is evaluated if any part names it, or has a rule for all other keys.
        unevaluated = self._gather("unevaluatedProperties")
        is_clear = len(unevaluated) == 1 or all(each is False for each in unevaluated)
        has_additional = bool(self._gather("additionalProperties"))
        self._unevaluated = unevaluated if is_clear and not has_additional else []
        self._patterns = list({p: 0 for each in self._gather("patternProperties") for p in each})

    def merge(self) -> list[Branch]:
        required = dict.fromkeys(name for each in self._gather("required") for name in each)
        least, most = scalars.counts(self._parts, "Properties")
        if most is not None and most < max(least, len(required)):
            return []
        names = [*(name for each in self._gather("properties") for name in each), *required]
        allowed, free_keys = self._allowed_keys(names)
        names = list(dict.fromkeys([*names, *allowed]))
        self._expander.spend(len(names) * len(self._parts))
        properties = {
            name: self._union(self._schemas_of(name) if name in allowed else [False])
            for name in names
        }
        # An object that lists its properties gets no others, unless its schema provides for them.
        is_open = not self._lists_keys or least > len(names)
        is_open |= any(keyword in part for part in self._parts for keyword in _OPENING_KEYWORDS)
        others = [pair for keys in free_keys for pair in self._others(keys, names, is_open)]
        return [Object(properties, [n for n in names if n in required], others, least, most)]

    def _gather(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self._parts if keyword in part]

    def _allowed_keys(self, names: list[str]) -> tuple[dict[str, None], list[String]]:
        """Return the keys that `propertyNames` lists or allows of `names`, and those it leaves."""
        if not (schemas := self._gather("propertyNames")):
            return dict.fromkeys(names), [String()]
        allowed, free, named = list[Any](), list[String](), domains.of_values(names)
        for alternative in self._expander.alternatives(schemas):
            domain = alternative.domain & _STRINGS
            for branch in scalars.merge(alternative._replace(domain=domain), self._regexes):
                if isinstance(branch, Constants):
                    allowed += branch.values
                elif isinstance(branch, String):
                    free.append(branch)
                    candidates = (named & domain).listed() or []
                    allowed += scalars.fitting(candidates, alternative.parts, self._regexes)
        return dict.fromkeys(allowed), free

    def _schemas_of(self, name: str) -> list[Subschema]:
        matches = self._regexes.matching(self._patterns, name) if self._patterns else frozenset()
        return self._schemas(name, None if matches is None else self._chosen(matches))

    def _schemas(self, name: str | None, matched: Sequence[str] | None) -> list[Subschema]:
        """Return the schemas of a key's value. `matched` are its patterns, if they are known."""
        schemas: list[Subschema] = []
        for part in self._parts:
            own = [part["properties"][name]] if name in part.get("properties", ()) else []
            if by_pattern := part.get("patternProperties"):
                own += [True] if matched is None else _values(by_pattern, matched)
            if not own and "additionalProperties" in part:
                own = [part["additionalProperties"]]
            schemas += own
        return schemas or [*self._unevaluated]

    def _others(
        self, keys: String, names: list[str], is_open: bool
    ) -> Iterator[tuple[String, Union]]:
        """Divide the keys that are no property by the patterns that they match."""
        for matches, are_others_absent in self._regions(keys, names):
            matched = self._chosen(matches)
            schemas = self._schemas(None, matched)
            if (matched or is_open) and False not in schemas:
                absent = [p for p in self._patterns if are_others_absent and p not in matched]
                region = replace(
                    keys,
                    patterns=[*keys.patterns, *matched],
                    absent_patterns=absent,
                    excluded=[*keys.excluded, *names],
                )
                yield region, self._union(schemas)

    def _regions(self, keys: String, names: list[str]) -> list[tuple[patterns.Matches, bool]]:
        if not (self._patterns or keys.patterns):
            return [(frozenset(), True)]
        within, regexes = [*keys.patterns], self._regexes
        if taken := [n for n in names if regexes.matching([*self._patterns, *within], n)]:
            within.append(patterns.none_of(taken))
        if (combinations := regexes.combinations(self._patterns, within)) is not None:
            return [(each, True) for each in combinations]
        # It is not known which patterns overlap, so a key may follow any one that it matches.
        singles = [(frozenset([index]), False) for index in range(len(self._patterns))]
        return [*singles, (frozenset(), True)]

    def _chosen(self, matches: patterns.Matches) -> list[str]:
        return [self._patterns[index] for index in sorted(matches)]


def _values(by_pattern: Json, matched: Sequence[str]) -> list[Subschema]:
    return [by_pattern[pattern] for pattern in matched if pattern in by_pattern]
