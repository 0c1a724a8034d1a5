"""Parse a schema's regex, and respell it so that llguidance and the validator read it alike.

JSON Schema prescribes ECMAScript's syntax, but schemas also come from Python, Rust and Java. What
is not understood here keeps its spelling, for those two to judge.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

Ranges: TypeAlias = tuple[tuple[int, int], ...]  # Each holds its first and its last code point.


class Characters(NamedTuple):
    """One character of a set. `ranges` is `None` if they are not known, as for `\\p{L}`."""

    text: str
    ranges: Ranges | None


class Special(NamedTuple):
    """An anchor, a word boundary, a backreference or a change of flags."""

    text: str


class Group(NamedTuple):
    opener: str
    branches: "list[list[Node]]"


class Repeat(NamedTuple):
    item: "Node"
    least: int
    most: int | None
    text: str


Node: TypeAlias = Characters | Special | Group | Repeat

ANYTHING = Characters(r"[\s\S]", ((0, sys.maxunicode),))
WORD: Ranges = ((48, 57), (65, 90), (95, 95), (97, 122))

_SPACES = (32, 0xA0, 0x1680, 0x2028, 0x2029, 0x202F, 0x205F, 0x3000, 0xFEFF)
_SETS: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": WORD,
    "s": ((9, 13), (0x2000, 0x200A), *((code, code) for code in _SPACES)),
}
# Pydantic's regexes are Rust's, which has these inside a class.
_POSIX = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": r"\w",
    "xdigit": "0-9A-Fa-f",
}
_CONTROLS = {"0": 0, "a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "e": 27}
_ANCHORS = {r"\A": "^", r"\z": "$", r"\Z": "$"}
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_SURROGATES = range(0xD800, 0xE000)

_HEX = "[0-9a-fA-F]"
_ESCAPE = (
    rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u{_HEX}{{4}}|\\U{_HEX}{{8}}"
    rf"|\\x{_HEX}{{2}}|\\[ux]\{{{_HEX}{{1,6}}\}}|\\[pP](?:\{{[\w=:^ -]+\}}|[A-Z])|\\c[A-Za-z]|\\."
)
_NESTED_CLASS = rf"\[:\^?(?:{'|'.join(_POSIX)}):\]|&&\[[^][]+\](?=\])"
_MEMBER = re.compile(f"{_ESCAPE}|{_NESTED_CLASS}|.", re.DOTALL)
_TOKEN = re.compile(
    rf"""(?P<special>[$^]|\\[AzZbB]|\\[1-9]\d?|\\k<\w+>|\(\?P=\w+\)|\(\?[a-zA-Z-]+\))
    |(?P<opener>\((?:\?(?:<?[=!]|P?<\w+>|>|[a-zA-Z-]*:))?)
    |(?P<quantifier>(?:[*+?]|\{{(?:\d{{1,10}}(?:,\ ?\d{{0,10}})?|,\d{{1,10}})\}})[?+]?)
    |(?P<members>\[\^\]|\[\^?+\]?+(?:\\.|{_NESTED_CLASS}|[^]\\])*+\])
    |{_ESCAPE}|.""",
    re.DOTALL | re.VERBOSE | re.ASCII,
)
_VERBOSE = re.compile(r"\(\?[a-z]*x[a-z]*\)")
_IGNORED_IF_VERBOSE = re.compile(r"(\\.|\[(?:\\.|[^]\\])*+\])|\s|#[^\n]*", re.DOTALL)
_MAX_DEPTH = 128


def parse(pattern: str) -> Group:
    """Return the regex's tree, or raise `ValueError` for what no dialect allows."""
    if _VERBOSE.match(pattern):
        pattern = _IGNORED_IF_VERBOSE.sub(lambda match: match[1] or "", pattern)
    open_groups = [Group("", [[]])]
    for token in _TOKEN.finditer(pattern):
        text, sequence = token[0], open_groups[-1].branches[-1]
        if token["opener"]:
            sequence.append(group := Group(text, [[]]))
            open_groups.append(group)
            if len(open_groups) > _MAX_DEPTH:
                raise ValueError("its groups are nested too deeply")
        elif text == ")" and len(open_groups) > 1:
            open_groups.pop()
        elif text == "|":
            open_groups[-1].branches.append([])
        elif text in (")", "[", "\\") or (token["quantifier"] and not sequence):
            raise ValueError(f"it has a stray {text} at {token.start()}")
        elif token["quantifier"]:
            sequence.append(_repeat(sequence.pop(), text))
        elif token["special"]:
            sequence.append(Special(_ANCHORS.get(text, text)))
        elif token["members"]:
            sequence.append(_class(text))
        elif text == ".":
            sequence.append(Characters(text, _complement([(10, 10), (13, 13)])))
        else:  # Under the flag x, an escaped space or # would mean something else.
            member = _member(text)
            sequence.append(member._replace(text=text) if text.isspace() or text == "#" else member)
    if len(open_groups) > 1:
        raise ValueError("it has an unclosed group")
    return open_groups[0]


def write(node: Node, dot: str = ".") -> str:
    if isinstance(node, Group):
        body = "|".join("".join(write(item, dot) for item in branch) for branch in node.branches)
        return f"{node.opener}{body})" if node.opener else body
    if isinstance(node, Repeat):
        return write(node.item, dot) + node.text
    return dot if node.text == "." else node.text


def walk(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Repeat):
        yield from walk(node.item)
    elif isinstance(node, Group):
        for branch in node.branches:
            for item in branch:
                yield from walk(item)


def literal(text: str) -> str:
    return "".join(_spell(ord(character)) for character in text)


def write_class(ranges: Iterable[tuple[int, int]]) -> str:
    members = "".join(_spell_range(*each) for each in _merged(ranges))
    return f"[{members}]" if members else r"[^\s\S]"


def intersection(first: Ranges, second: Ranges) -> Ranges:
    return _complement([*_complement(first), *_complement(second)])


def difference(first: Ranges, second: Iterable[tuple[int, int]]) -> Ranges:
    return _complement([*_complement(first), *second])


def _repeat(item: Node, text: str) -> Repeat:
    if text[0] in _QUANTIFIERS:
        return Repeat(item, *_QUANTIFIERS[text[0]], text)
    text = text.replace(" ", "").replace("{,", "{0,")
    bounds = text[1 : text.index("}")].split(",")
    return Repeat(item, int(bounds[0]), int(bounds[-1]) if bounds[-1] else None, text)


def _class(text: str) -> Characters:
    negated = text.startswith("[^")
    spellings = _MEMBER.findall(text, 1 + negated)[-2::-1]
    members, limit = [], spellings and spellings[0].startswith("&&") and spellings.pop(0)[2:]
    while spellings:
        first = spellings.pop()
        # A hyphen beside a set such as \w is only a hyphen.
        if len(spellings) > 1 and spellings[-1] == "-":
            low, high = _code(first), _code(spellings[-2])
            if low is not None and high is not None:
                if low > high:
                    raise ValueError(f"the range {first}-{spellings[-2]} is out of order")
                members.append(Characters(_spell_range(low, high), ((low, high),)))
                del spellings[-2:]
                continue
        if _code(first) not in _SURROGATES:
            members.append(_member(first))
    if not (body := "".join(member.text for member in members)):
        return ANYTHING if negated else Characters(write_class(()), ())
    allowed = _class(limit).ranges if limit else ANYTHING.ranges
    if allowed is None or any(member.ranges is None for member in members):
        return Characters(text if limit else f"[{'^' * negated}{body}]", None)
    ranges = [each for member in members for each in member.ranges or ()]
    outside = _merged([*_complement(ranges), *_complement(allowed)])
    inside = outside if negated else _complement(outside)
    return Characters(write_class(inside) if limit else f"[{'^' * negated}{body}]", inside)


def _member(text: str) -> Characters:
    if (code := _code(text)) is not None:
        spelling = write_class(()) if code in _SURROGATES else _spell(code)
        return Characters(spelling, ((code, code),))
    if text.startswith("[:"):
        name = text.strip("[:^]")
        members = _class(f"[{'^' * ('^' in text)}{_POSIX[name]}]").ranges or ()
        return Characters(write_class(members)[1:-1], members)
    ranges = _SETS.get(text[1:].lower())
    return Characters(text, _complement(ranges) if ranges and text.isupper() else ranges)


def _code(text: str) -> int | None:
    """Return the code point of a spelling that stands for one character."""
    if len(text) == 1:
        return ord(text)
    kind, rest = text[1], text[2:]
    if text[0] != "\\" or kind in "dDwWsSpP":
        return None
    if not rest:
        return _CONTROLS.get(kind, ord(kind))
    if kind == "c":
        return ord(rest) % 32
    high, _, low = rest.strip("{}").partition(r"\u")
    code = 0x10000 + (int(high, 16) % 1024 << 10) + int(low, 16) % 1024 if low else int(high, 16)
    return min(code, sys.maxunicode)


def _spell(code: int) -> str:
    if code <= 32 or code == 127:
        return f"\\x{code:02x}"
    return "\\" * (chr(code) in r"\.+*?()|[]{}^$#&-~") + chr(code)


def _spell_range(low: int, high: int) -> str:
    """No text holds a surrogate, and Rust's regexes cannot name one."""
    low = _SURROGATES.stop if low in _SURROGATES else low
    high = _SURROGATES.start - 1 if high in _SURROGATES else high
    return "" if low > high else _spell(low) if low == high else f"{_spell(low)}-{_spell(high)}"


def _merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def _complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    edges = [-1, *(edge for each in _merged(ranges) for edge in each), sys.maxunicode + 1]
    gaps = zip(edges[::2], edges[1::2], strict=True)
    return tuple((before + 1, after - 1) for before, after in gaps if before + 1 < after)
