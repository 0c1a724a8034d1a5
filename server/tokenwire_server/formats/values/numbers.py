"""Terminals for numbers. Bounds are compared digit by digit, so their size does not matter."""

import json
from collections.abc import Iterator
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction

from tokenwire_server.formats.lark import Lark
from tokenwire_server.schemas.graph import Bound, Number
from tokenwire_server.schemas.scalars import common_multiple, has_room

_WHOLE, _EXPONENT = "(0|[1-9][0-9]*)", "[eE][+-]?[0-9]+"
# Zeros that change no value are bounded, since a model could go on in them for ever.
_ZEROS = "0{0,8}"
_FRACTION, _ZERO_FRACTION = r"(\.[0-9]+)?", rf"(\.0{_ZEROS})?"
_MANTISSA = f"/[1-9]{_FRACTION}[eE]/"
# A comparison's regex grows with the square of its digits, so a longer bound is rounded outwards.
_MAX_DIGITS = 40
_BELOW_LEAST_DOUBLE = Decimal("4e-324")  # Most parsers would read anything less as 0.
# llguidance holds a step's digits in 32 bits, and a bound as a double.
_MAX_STEP_DECIMALS, _MAX_STEP, _MAX_EXACT_DOUBLE = 9, 2**32, 2**53


def constant(value: float) -> str:
    """Return a regex for a number as JSON writes it, or in full with any zeros after it."""
    plain = f"{Decimal(repr(value)):f}"
    plain = plain.rstrip("0").rstrip(".") if "." in plain else plain
    regex = plain.replace(".", r"\.") + (_ZEROS if "." in plain else _ZERO_FRACTION)
    written = repr(value).replace(".", r"\.").replace("+", r"\+?").replace("-0", "-0?")
    return f"{regex}|{written}" if "e" in written else regex


def terminal(lark: Lark, number: Number) -> str:
    """Return a terminal that holds the bounds, and a step only as far as it makes an integer."""
    is_integer = number.step is not None and number.step.denominator == 1
    fraction, exponent = (
        (_ZERO_FRACTION, r"[eE]\+?[0-9]+") if is_integer else (_FRACTION, _EXPONENT)
    )
    # Only with one digit before the point does an exponent tell how large a number is.
    mantissa = (
        "[1-9]" if any(bound and bound.value for bound in (number.lower, number.upper)) else _WHOLE
    )
    digits = f"/{_WHOLE}{fraction}|{mantissa}{fraction}{exponent}/"
    ways = (f"{sign} ({_within(digits, *bounds)})" for sign, *bounds in _by_sign(number))
    return lark.terminal(" | ".join(ways))


def multiples(number: Number) -> str | None:
    """Return an expression for a number with a step other than 1, if llguidance can hold to it.

    It takes a multiple only with as many decimals as its step has, so each count gets a step.
    """
    if not (step := number.step) or step == 1:
        return None
    counts = (n for n in range(_MAX_STEP_DECIMALS + 1) if (step * 10**n).denominator == 1)
    if (decimals := next(counts, None)) is None or step * 10**decimals >= _MAX_STEP:
        return None
    steps = sorted({common_multiple(step, Fraction(1, 10**n)) for n in range(decimals + 1)})
    ways = []
    for sign, lower, upper in _by_sign(number):
        schema: dict[str, object] = {
            "type": "number" if decimals else "integer",
            "minimum": 0,
            "anyOf": [{"multipleOf": float(each)} for each in steps],
            "x-guidance": {"whitespace_flexible": False},
        }
        for bound, name in ((lower, "Minimum"), (upper, "Maximum")):
            if bound and bound.value <= _MAX_EXACT_DOUBLE:
                schema[f"exclusive{name}" if bound.exclusive else name.lower()] = float(bound.value)
        ways.append(f"{sign} %json {json.dumps(schema)}")
    return f"({' | '.join(ways)})" + ("" if decimals else rf" /\.0{_ZEROS}/?")


def _by_sign(number: Number) -> Iterator[tuple[str, Bound | None, Bound | None]]:
    """Yield each sign that a number may have, with the bounds on its digits."""
    lower, upper = _rounded(number.lower, ROUND_FLOOR), _rounded(number.upper, ROUND_CEILING)
    zero, above_zero = Bound(Decimal(0), False), Bound(Decimal(0), True)
    if has_room(Number(least := max(lower or zero, zero), upper, number.step)):
        yield "", least if least != zero else None, upper
    least, most = max(_negated(upper) or zero, zero), _negated(lower)
    if has_room(Number(max(least, above_zero), most, number.step)):
        yield '"-"', least if least != zero else None, most


def _rounded(bound: Bound | None, rounding: str) -> Bound | None:
    return bound and bound._replace(value=Context(_MAX_DIGITS, rounding).normalize(bound.value))


def _negated(bound: Bound | None) -> Bound | None:
    return bound and bound._replace(value=bound.value.copy_negate())


def _within(digits: str, lower: Bound | None, upper: Bound | None) -> str:
    """Return an expression for the numbers without a sign that lie between two bounds."""
    conditions = [digits]
    if lower:
        conditions.append(f"({_above(lower.value or _BELOW_LEAST_DOUBLE, lower.exclusive)})")
    if upper:
        conditions.append(f"~({_above(upper.value, not upper.exclusive)})")
    return " & ".join(conditions)


def _above(value: Decimal, exclusive: bool) -> str:
    """Tell of a number without a sign whether it has a higher order, or higher digits."""
    if not value:
        return "/[0.]*[1-9].*/"
    order = value.adjusted()
    if order >= 0:
        higher, same = (f"/[1-9][0-9]{{{n}}}{_FRACTION}/" for n in (f"{order + 1},", order))
        higher_exponent, same_exponent = rf"/\+?/ {_more_than(order)}", rf"/\+?0*{order}/"
        same_exponent += "" if order else " | /-0+/"
    else:
        zeros = -order - 1
        fewer_zeros = rf"|0\.0{{0,{zeros - 1}}}[1-9][0-9]*" if zeros else ""
        higher, same = f"/[1-9][0-9.]*{fewer_zeros}/", rf"/0\.0{{{zeros}}}[1-9][0-9]*/"
        higher_exponent = rf'/\+?[0-9]+/ | "-" (/[0-9]+/ & ~{_more_than(zeros)})'
        same_exponent = f"/-0*{-order}/"
    digits = "".join(map(str, value.as_tuple().digits))
    ways = [r"\.?".join([*start, digit]) for start, digit in _first_higher_digit(digits)]
    ways.append(r"\.?".join(digits) + ("[0.]*[1-9]" if exclusive else ""))
    same_order = f"({same} | {_MANTISSA} ({same_exponent})) & /[0.]*({'|'.join(ways)}).*/"
    return f"{higher} | {_MANTISSA} ({higher_exponent}) | {same_order}"


def _more_than(whole: int) -> str:
    """Return a regex for the larger whole numbers, with any zeros before them."""
    digits = str(whole)
    ways = [
        f"{start}{digit}[0-9]{{{len(digits) - len(start) - 1}}}"
        for start, digit in _first_higher_digit(digits)
    ]
    return f"/0*({'|'.join([f'[1-9][0-9]{{{len(digits)},}}', *ways])})/"


def _first_higher_digit(digits: str) -> list[tuple[str, str]]:
    """Return each start that higher digits may share with these, and the class that follows it."""
    return [(digits[:n], f"[{int(each) + 1}-9]") for n, each in enumerate(digits) if each != "9"]
