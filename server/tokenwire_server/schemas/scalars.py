"""Merge an alternative's keywords for numbers and strings into ones that llguidance has.

What nothing satisfies is left out here, since llguidance fails on a definition that is empty.
"""

import operator
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any

from tokenwire_server.core.errors import invalid
from tokenwire_server.schemas import domains, patterns, string_formats
from tokenwire_server.schemas.alternatives import Alternative
from tokenwire_server.schemas.dialects import TYPES, Json

_EXACT = 2**53  # llguidance holds numbers as doubles.
_TINY = 1e-100  # It spells out a bound's digits, and its regexes can nest only so deeply.
_LONGEST = 2**31
_NUMBERS = frozenset({"integer", "number"})
_SCALARS = domains.Domain(frozenset(TYPES) - {"array", "object"})
_BOUNDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


def merge(field: str, alternative: Alternative, regexes: patterns.Patterns) -> list[Json]:
    """Return one node for all of the alternative's scalars, if it has any."""
    domain = alternative.domain & _SCALARS
    types, values, rules = set(domain.types), domain.listed(), list[Json]()
    if types & _NUMBERS:
        bounds = _bounds(field, alternative.parts)
        rules += [bounds, *_other_number_rules(alternative)]
        if values is not None:
            values = [v for v in values if domains.type_of(v) not in _NUMBERS or _within(v, bounds)]
        elif not _has_room(bounds):
            types -= _NUMBERS
    if "string" in types:
        least, most = counts(alternative.parts, "Length")
        longest = _LONGEST if most is None else min(most, _LONGEST)
        needs = string_patterns(alternative)
        if values is None:
            if least > longest:
                types.remove("string")
            rules.append({"minLength": least} if least else {})
            rules.append({"maxLength": longest} if longest < _LONGEST else {})
            rules += ({"pattern": regex} for regex in regexes.plain(needs))
        else:
            texts = (value for value in values if isinstance(value, str))
            unfit = {text for text in texts if not least <= len(text) <= longest}
            values = [value for value in values if value not in unfit]
            values, undecided = _matching(values, needs, regexes)
            rules += ({"pattern": regex} for regex in regexes.plain(undecided))
        names = dict.fromkeys(part.get("format") for part in alternative.parts)
        rules += ({"format": name} for name in names if name in string_formats.BUILT_IN)
    if values is not None:
        types = set(map(domains.type_of, values))
        if domain.size:  # Otherwise the types say it all.
            rules.append({"enum": exact(field, values)})
    elif "boolean" in types and len(flags := (domain & domains.BOOLEANS).listed() or []) < 2:
        rules.append({"anyOf": [{"enum": flags}, {"type": sorted(domain.types - {"boolean"})}]})
    return [_joined(types, rules)] if types else []


def counts(parts: Sequence[Json], noun: str) -> tuple[int, int | None]:
    """Return the tightest bounds, such as `minItems` and `maxItems` for `Items`."""
    least = max((part.get(f"min{noun}", 0) for part in parts), default=0)
    return least, min((part[f"max{noun}"] for part in parts if f"max{noun}" in part), default=None)


def string_patterns(alternative: Alternative) -> list[str]:
    found = []
    for part in alternative.parts:
        name = part.get("format")
        if "pattern" in part:
            found.append(part["pattern"])
        elif name in string_formats.BY_CONVENTION:
            found.append(f"^(?:{string_formats.BY_CONVENTION[name]})$")
        if name in string_formats.STANDARD:
            found.append(f"^(?:{string_formats.STANDARD[name]})$")
    if texts := [each for each in alternative.domain.excluded.values() if isinstance(each, str)]:
        found.append(patterns.none_of(texts))
    return found


def exact(field: str, values: Sequence[Any]) -> list[Any]:
    """Return the values that llguidance can write, unless that would be none of them."""
    kept = list(filter(_is_exact, values))
    if values and not kept:
        raise invalid(field, "an integer beyond 2^53 cannot be enforced; use a string")
    return kept


def _is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or abs(value) <= _EXACT


def _joined(types: set[str], rules: Iterable[Json]) -> Json:
    names = [t for t in TYPES if t in types and not (t == "integer" and "number" in types)]
    node: Json = {"type": names if names[1:] else names[0]}
    for rule in rules:
        if "anyOf" in rule or not node.keys().isdisjoint(rule):
            node.setdefault("allOf", []).append(rule)
        else:
            node |= rule
    return node


def _matching(
    values: list[Any], needs: list[str], regexes: patterns.Patterns
) -> tuple[list[Any], list[str]]:
    """Return the values that may match the patterns, and the patterns if any is still needed."""
    kept, undecided = [], []
    for value in values:
        matches = regexes.matching(needs, value) if needs and isinstance(value, str) else needs
        if matches is None:
            undecided = needs
        if matches is None or len(matches) == len(needs):
            kept.append(value)
    return kept, undecided


def _bounds(field: str, parts: Sequence[Json]) -> Json:
    bounds = {}
    for keyword in _BOUNDS:
        sign, tightest = (-1, max) if "inimum" in keyword else (1, min)
        if given := [part[keyword] for part in parts if keyword in part]:
            [bound] = exact(field, [tightest(*given, _EXACT * sign)])
            bounds[keyword] = -sign * _TINY if 0 < abs(bound) < _TINY else bound
    return bounds


def _within(number: float, bounds: Json) -> bool:
    return all(_BOUNDS[keyword](number, bound) for keyword, bound in bounds.items())


def _has_room(bounds: Json) -> bool:
    low = max((bound for keyword, bound in bounds.items() if "inimum" in keyword), default=None)
    high = min((bound for keyword, bound in bounds.items() if "aximum" in keyword), default=None)
    return low is None or high is None or low < high or _within(low, bounds)


def _other_number_rules(alternative: Alternative) -> list[Json]:
    steps = (part["multipleOf"] for part in alternative.parts if "multipleOf" in part)
    rules: list[Json] = [{"multipleOf": step} for step in steps if _has_few_digits(step)]
    excluded = filter(_is_exact, alternative.domain.excluded.values())
    if holes := sorted(value for value in excluded if domains.type_of(value) in _NUMBERS):
        gaps = [{"exclusiveMinimum": a, "exclusiveMaximum": b} for a, b in pairwise(holes)]
        ends = [{"exclusiveMaximum": holes[0]}, {"exclusiveMinimum": holes[-1]}]
        rules.append({"anyOf": gaps + ends})
    return rules


def _has_few_digits(step: float) -> bool:
    """llguidance holds the digits of a step in 32 bits."""
    decimals = max(-int(Decimal(repr(step)).normalize().as_tuple().exponent), 0)
    return decimals <= 9 and step * 10**decimals < 2**32
