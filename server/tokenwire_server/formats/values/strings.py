"""Terminals for strings, in which a character may stand as it is or as an escape."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import jsonschema_rs
from llguidance import regex_to_lark

from tokenwire_server.core.workers import raise_if_cancelled
from tokenwire_server.schemas import regex_syntax
from tokenwire_server.schemas.graph import String
from tokenwire_server.schemas.patterns import Patterns, counts_phrases, whole_match
from tokenwire_server.schemas.regex_syntax import (
    ANYTHING,
    Characters,
    Group,
    Node,
    Ranges,
    Repeat,
    difference,
    intersection,
    write_class,
)

_SHORT_ESCAPES = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"} | {c: c for c in '"\\/'}
_CONTROLS, _BEYOND_ASCII = (0, 0x1F), (0x80, sys.maxunicode)
_BASIC_PLANE, _OTHER_PLANES = ((0, 0xD7FF), (0xE000, 0xFFFF)), ((0x10000, sys.maxunicode),)
# Encoders escape only these. Were a letter allowed its escape too, no key would ever be forced.
_ESCAPED_ASCII = "".join(map(chr, range(0x20))) + "\"&'+/<=>\\`\x7f"
_ESCAPED: Ranges = (*((ord(each), ord(each)) for each in _ESCAPED_ASCII), _BEYOND_ASCII)
_MAX_LENGTH = 2**31  # llguidance counts no further.


@dataclass(frozen=True)
class Spelling:
    """How characters are written between two quotes. With no quote, there are no escapes."""

    quote: str = ""
    python: bool = False
    cache_partition: str = ""  # A spelling is the key of this module's caches, so they keep to it.

    def constants(self, texts: Iterable[str]) -> str:
        """Return a terminal for the inside of any of these strings."""
        alternatives = []
        for text in texts:
            raise_if_cancelled()
            alternatives.append("".join(_character(self, each) for each in text))
        return _terminal("|".join(alternatives))

    def conditions(self, string: String, regexes: Patterns) -> list[str]:
        """Return terminals that the inside of a string must all match."""
        least, most = min(string.min_length, _MAX_LENGTH), string.max_length
        plain = regexes.plain(string.patterns)
        # Counting both words and characters takes llguidance more steps than a token may have.
        most = None if any(map(counts_phrases, plain)) else most
        conditions = [_pattern(self, each) for each in plain]
        if least or most is not None or not conditions:
            most_text = "" if most is None or most >= _MAX_LENGTH else most
            conditions.insert(0, _terminal(f"{_class(self, ANYTHING)}{{{least},{most_text}}}"))
        absent = filter(None, map(regexes.exact, string.absent_patterns))
        conditions += (f"~{_pattern(self, each)}" for each in absent)
        return conditions + ([f"~{self.constants(string.excluded)}"] if string.excluded else [])


@lru_cache(64)
def _pattern(spelling: Spelling, regex: str) -> str:
    raise_if_cancelled()
    return _terminal(_write(spelling, whole_match(regex_syntax.parse(regex))))


def _write(spelling: Spelling, node: Node) -> str:
    if isinstance(node, Group):
        branches = ("".join(_write(spelling, item) for item in each) for each in node.branches)
        return f"{node.opener}{'|'.join(branches)}{')' * bool(node.opener)}"
    if isinstance(node, Repeat):
        return _write(spelling, node.item) + node.text
    if isinstance(node, Characters):
        return _class(spelling, node)
    return "" if node.text in ("^", "$") else node.text


def _terminal(regex: str) -> str:
    return f"/(?:{regex_to_lark(regex, 'dw')})/"


@lru_cache(4096)
def _character(spelling: Spelling, character: str) -> str:
    code = ord(character)
    return _class(spelling, Characters(regex_syntax.literal(character), ((code, code),)))


@lru_cache(4096)
def _class(spelling: Spelling, node: Characters) -> str:
    """Return a regex for each way to write one of these characters."""
    ranges = _loose_ranges(node.text) if node.ranges is None else node.ranges
    escaped = ranges if node == ANYTHING else intersection(ranges, _ESCAPED)
    if not (spelling.quote and escaped):
        return node.text
    never_raw = (_CONTROLS, *((ord(each), ord(each)) for each in (spelling.quote, "\\")))
    raw = write_class(difference(ranges, never_raw))
    if node.ranges is None:
        raw = f"[{node.text}&&{raw}]"
    return rf"(?:{raw}|\\(?-i:{'|'.join(_escapes(escaped, spelling.python))}))"


def _loose_ranges(text: str) -> Ranges:
    r"""Return bounds on a class such as `\p{L}`, which are exact for the ASCII that is escaped."""
    try:
        matches = jsonschema_rs.Draft202012Validator({"pattern": text}).is_valid
    except ValueError:  # llguidance will name the fault.
        return ()
    outside = ((ord(each), ord(each)) for each in _ESCAPED_ASCII if not matches(each))
    return difference(((0, sys.maxunicode),), outside)


def _escapes(ranges: Ranges, python: bool) -> Iterator[str]:
    """Yield regexes for what may follow a backslash."""
    short = _SHORT_ESCAPES | {"'": "'"} if python else _SHORT_ESCAPES
    letters = [ord(v) for k, v in short.items() if any(a <= ord(k) <= b for a, b in ranges)]
    if letters:
        yield write_class((each, each) for each in letters)
    for low, high in intersection(ranges, _BASIC_PLANE):
        yield f"u{_hexadecimal(low, high, 4)}"
    for low, high in intersection(ranges, _OTHER_PLANES):
        for leads, trails in _two_digits(low - 0x10000, high - 0x10000, 0x400):
            lead = _hexadecimal(0xD800 + leads[0], 0xD800 + leads[1], 4)
            yield rf"u{lead}\\u{_hexadecimal(0xDC00 + trails[0], 0xDC00 + trails[1], 4)}"
        if python:
            yield f"U{_hexadecimal(low, high, 8)}"
    for low, high in intersection(ranges, ((0, 0xFF),)) if python else ():
        yield f"x{_hexadecimal(low, high, 2)}"


def _hexadecimal(low: int, high: int, width: int) -> str:
    if high - low + 1 == 16**width:
        return f"[0-9a-fA-F]{{{width}}}" if width else ""
    ways = []
    for (first, last), rest in _two_digits(low, high, 16 ** (width - 1)):
        digits = "".join(f"{digit:x}" for digit in range(first, last + 1))
        upper = "".join(filter(str.isalpha, digits)).upper()
        ways.append(f"[{digits}{upper}]{_hexadecimal(*rest, width - 1)}")
    return f"(?:{'|'.join(ways)})" if ways[1:] else ways[0]


def _two_digits(low: int, high: int, base: int) -> Iterator[Ranges]:
    """Cut a range into parts, in each of which the quotient and the remainder vary freely."""
    (first, start), (last, end) = divmod(low, base), divmod(high, base)
    if first == last:
        yield (first, first), (start, end)
        return
    if start:
        yield (first, first), (start, base - 1)
    if (whole := (first + bool(start), last - (end < base - 1)))[0] <= whole[1]:
        yield whole, (0, base - 1)
    if end < base - 1:
        yield (last, last), (0, end)
