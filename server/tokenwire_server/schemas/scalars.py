"""Merge an alternative's keywords for numbers and strings into ones that llguidance has."""

from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any

from tokenwire_server.schemas import patterns, string_formats
from tokenwire_server.schemas.alternatives import Alternative
from tokenwire_server.schemas.dialects import Json
from tokenwire_server.schemas.domains import type_of

INEXACT = "an integer beyond 2^53 cannot be enforced; use a string"

_EXACT = 2**53  # llguidance holds numbers as doubles.
_TINY = 1e-100  # It spells out a bound's digits, and its regexes can nest only so deeply.
_LONGEST = 2**31


def counts(parts: Sequence[Json], noun: str) -> tuple[int, int | None]:
    """Return the tightest bounds, such as `minItems` and `maxItems` for `Items`."""
    least = max((part.get(f"min{noun}", 0) for part in parts), default=0)
    return least, min((part[f"max{noun}"] for part in parts if f"max{noun}" in part), default=None)


def number_rules(alternative: Alternative) -> list[Json]:
    rules: list[Json] = []
    for sign, tightest, name in ((-1, max, "minimum"), (1, min, "maximum")):
        for keyword in (name, f"exclusive{name.title()}"):
            if bounds := [part[keyword] for part in alternative.parts if keyword in part]:
                bound = tightest(*bounds, _EXACT * sign)
                rules.append({keyword: -sign * _TINY if 0 < abs(bound) < _TINY else bound})
    steps = (part["multipleOf"] for part in alternative.parts if "multipleOf" in part)
    rules += ({"multipleOf": step} for step in steps if _has_few_digits(step))
    excluded = alternative.domain.excluded.values()
    if holes := sorted(v for v in excluded if type_of(v) in ("integer", "number") and is_exact(v)):
        gaps = [{"exclusiveMinimum": a, "exclusiveMaximum": b} for a, b in pairwise(holes)]
        ends = [{"exclusiveMaximum": holes[0]}, {"exclusiveMinimum": holes[-1]}]
        rules.append({"anyOf": gaps + ends})
    return rules


def string_rules(alternative: Alternative, regexes: patterns.Patterns) -> list[Json]:
    least, most = counts(alternative.parts, "Length")
    rules: list[Json] = [{"minLength": least}] if least else []
    if most is not None and most < _LONGEST:
        rules.append({"maxLength": most})
    names = dict.fromkeys(part["format"] for part in alternative.parts if "format" in part)
    rules += ({"format": name} for name in names if name in string_formats.BUILT_IN)
    plain = (regex for each in string_patterns(alternative) for regex in regexes.plain(each))
    return rules + [{"pattern": regex} for regex in dict.fromkeys(plain)]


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


def is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or abs(value) <= _EXACT


def _has_few_digits(step: float) -> bool:
    """llguidance holds the digits of a step in 32 bits."""
    decimals = max(-int(Decimal(repr(step)).normalize().as_tuple().exponent), 0)
    return decimals <= 9 and step * 10**decimals < 2**32
