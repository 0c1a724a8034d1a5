"""Rules for the members of an object or the items of an array, up to what closes them."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenwire_server.formats.lark import Lark

_PARAMETER_BITS = 64  # A parametric rule of llguidance has one such integer as its memory.
_MAX_COUNT = 10_000  # The validator alone holds a higher bound, which would take too many rules.


class Counts(NamedTuple):
    least: int = 0
    most: int | None = None


class Punctuation(NamedTuple):
    comma: str
    closer: str


def in_order(
    lark: Lark, first: Sequence[str], rest: str, counts: Counts, marks: Punctuation
) -> str:
    """Return an expression for as many of `first` as there are items, and then for `rest`."""
    least, most = _bounded(counts)
    first = (first or [rest])[:most]
    tail = ""
    if most is None or most > len(first):
        most_text = "" if most is None else most - len(first)
        tail = f"({marks.comma} {rest}){{{max(least - len(first), 0)},{most_text}}}"
    for index in reversed(range(len(first))):
        tail = f"{marks.comma if index else ''} {first[index]} {tail}"
        tail = tail if index < least else f"{lark.rule(tail)}?"
    return f"{tail} {marks.closer}"


def in_any_order(
    lark: Lark,
    required: Sequence[str],
    optional: Sequence[str],
    others: Sequence[str],
    counts: Counts,
    marks: Punctuation,
) -> str:
    """Return an expression for the required members in order, and the rest anywhere among them.

    An optional member may come once, and another any number of times. The rules' parameter holds
    the count of required members so far, the count of the rest, and a bit for each optional one.
    Those for which no bit is left may repeat.
    """
    written = len(required)
    least, most = _bounded(counts)
    least, most = max(least - written, 0), None if most is None else most - written
    if most == 0 or not (optional or others):
        return in_order(lark, required, "", Counts(written, written), marks)
    if not (required or optional):
        return in_order(lark, (), lark.one_of(others), counts, marks)

    count_start = max(written, 1).bit_length()
    bits_start = count_start + max(least, most or 0, 1).bit_length()
    tracked = optional[: _PARAMETER_BITS - bits_start]
    repeatable = [*optional[len(tracked) :], *others]
    place, count = f"[0:{count_start}]", f"[{count_start}:{bits_start}]"
    has_room = "true" if most is None else f"lt({count}, {most})"
    is_any_left = (
        "true" if repeatable else f"not(is_ones([{bits_start}:{bits_start + len(tracked)}]))"
    )

    member, counted, after = (lark.reserve() for _ in range(3))
    ways = [
        f"{each} {after}::incr({place}) %if eq({place}, {index})"
        for index, each in enumerate(required)
    ]
    ways += (
        f"{each} {counted}::set_bit({bit}) %if and(bit_clear({bit}), {has_room})"
        for bit, each in enumerate(tracked, bits_start)
    )
    ways += [f"{lark.one_of(repeatable)} {counted}::_ %if {has_room}"] if repeatable else []
    goes_on = f"or(lt({place}, {written}), and({has_room}, {is_any_left}))"
    may_end = f"and(eq({place}, {written}), ge({count}, {least}))"
    lark.define(member, " | ".join(ways), "::_")
    # llguidance would drop the increment from a rule that has one reference and no condition.
    lark.define(counted, f"{after}::incr({count}) %if ge({count}, 0)", "::_")
    lark.define(
        after, f"{marks.comma} {member}::_ %if {goes_on} | {marks.closer} %if {may_end}", "::_"
    )
    return lark.one_of([f"{member}::0", *[marks.closer] * (not written and not least)])


def _bounded(counts: Counts) -> Counts:
    is_held = counts.most is not None and counts.most <= _MAX_COUNT
    return Counts(min(counts.least, _MAX_COUNT), counts.most if is_held else None)
