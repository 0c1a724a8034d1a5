"""Merge an alternative's keywords for numbers and strings. What nothing satisfies is left out."""

import math
from collections.abc import Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from typing import Any

from tokenwire_server.schemas import domains, string_formats
from tokenwire_server.schemas.alternatives import Alternative
from tokenwire_server.schemas.dialects import TYPES, Json
from tokenwire_server.schemas.graph import Bound, Branch, Constants, Number, String
from tokenwire_server.schemas.patterns import Patterns

_NUMBERS = frozenset({"integer", "number"})
_SCALARS = domains.Domain(frozenset(TYPES) - {"array", "object"})
_WORDS = domains.of_values([None, True, False])


def merge(alternative: Alternative, regexes: Patterns) -> list[Branch]:
    domain, parts = alternative.domain & _SCALARS, alternative.parts
    if (values := domain.listed()) is not None:
        kept = fitting(values, parts, regexes)
        return [Constants(kept)] if kept else []
    words = (domain & _WORDS).listed()
    branches: list[Branch] = [Constants(words)] if words else []
    excluded = list(domain.excluded.values())
    if domain.types & _NUMBERS:
        number = _number(parts, is_integer="number" not in domain.types)
        holes = sorted(_decimal(each) for each in excluded if domains.type_of(each) in _NUMBERS)
        branches += (each for each in _between(number, holes) if has_room(each))
    if "string" in domain.types:
        string = String(*counts(parts, "Length"), list(_string_patterns(parts)))
        string.excluded = [each for each in excluded if isinstance(each, str)]
        if regexes.may_match(string.patterns, string.min_length, string.max_length):
            branches.append(string)
    return branches


def fitting(values: Sequence[Any], parts: Sequence[Json], regexes: Patterns) -> list[Any]:
    """Return the scalars that satisfy the parts, or of which only the validator can tell."""
    number, (least, most) = _number(parts, is_integer=False), counts(parts, "Length")
    needs = [part["pattern"] for part in parts if "pattern" in part]

    def fits(value: Any) -> bool:
        if domains.type_of(value) in _NUMBERS:
            return holds(number, value)
        if not isinstance(value, str):
            return True
        if len(value) < least or (most is not None and len(value) > most):
            return False
        matches = regexes.matching(needs, value) if needs else None
        return matches is None or len(matches) == len(needs)

    return list(filter(fits, values))


def holds(number: Number, value: float) -> bool:
    exact = [Bound(_decimal(value), False)]
    return exact[0].value.is_finite() and has_room(_narrowed(number, exact, exact))


def counts(parts: Sequence[Json], noun: str) -> tuple[int, int | None]:
    """Return the tightest bounds, such as `minItems` and `maxItems` for `Items`."""
    least = max((part.get(f"min{noun}", 0) for part in parts), default=0)
    return least, min((part[f"max{noun}"] for part in parts if f"max{noun}" in part), default=None)


def common_multiple(first: Fraction, second: Fraction) -> Fraction:
    numerator = math.lcm(first.numerator, second.numerator)
    return Fraction(numerator, math.gcd(first.denominator, second.denominator))


def _string_patterns(parts: Sequence[Json]) -> Iterator[str]:
    for part in parts:
        name = part.get("format")
        if "pattern" in part:
            yield part["pattern"]
        elif name in string_formats.BY_CONVENTION:
            yield f"^(?:{string_formats.BY_CONVENTION[name]})$"
        if name in string_formats.STANDARD:
            yield f"^(?:{string_formats.STANDARD[name]})$"


def _decimal(number: float) -> Decimal:
    """A float stands for the digits that the schema has, and not for its binary value."""
    return Decimal(repr(number))


def _number(parts: Sequence[Json], *, is_integer: bool) -> Number:
    def bounds(inclusive: str, exclusive: str) -> list[Bound]:
        given = ((part[k], k) for part in parts for k in (inclusive, exclusive) if k in part)
        return [Bound(_decimal(value), keyword == exclusive) for value, keyword in given]

    steps = [Fraction(_decimal(part["multipleOf"])) for part in parts if "multipleOf" in part]
    steps += [Fraction(1)] * is_integer
    number = Number(step=reduce(common_multiple, steps) if steps else None)
    lowers, uppers = bounds("minimum", "exclusiveMinimum"), bounds("maximum", "exclusiveMaximum")
    return _narrowed(number, lowers, uppers)


def _narrowed(number: Number, lowers: Sequence[Bound], uppers: Sequence[Bound]) -> Number:
    lower = max(filter(None, [number.lower, *lowers]), default=None)
    all_uppers = filter(None, [number.upper, *uppers])
    upper = min(all_uppers, key=lambda bound: (bound.value, not bound.exclusive), default=None)
    return Number(lower, upper, number.step)


def _between(number: Number, holes: Sequence[Decimal]) -> Iterator[Number]:
    edges = [[Bound(hole, True)] for hole in holes]
    for lower, upper in zip([[], *edges], [*edges, []], strict=True):
        yield _narrowed(number, lower, upper)


def has_room(number: Number) -> bool:
    if not (number.lower and number.upper):
        return True
    least, most = Fraction(number.lower.value), Fraction(number.upper.value)
    if not (step := number.step):
        is_closed = not (number.lower.exclusive or number.upper.exclusive)
        return least < most or (least == most and is_closed)
    first = step * (least // step + 1 if number.lower.exclusive else math.ceil(least / step))
    return first < most or (first == most and not number.upper.exclusive)
