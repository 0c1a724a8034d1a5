"""Grammar rules for the values and keys of arguments that are not written as one JSON object."""

import re
from collections.abc import Callable

from llguidance import regex_to_lark

from tokenwire_server.core.errors import invalid
from tokenwire_server.formats.arguments.literals import BARE_KEY
from tokenwire_server.formats.arguments.shapes import Property, Shape
from tokenwire_server.formats.lark import Lark, quoted

_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^]\\])*]")
_PYTHON_CONSTANTS: dict[str, tuple[object, ...]] = {"boolean": (True, False), "null": (None,)}
_ANY_KEY = r"/[a-zA-Z_][a-zA-Z0-9_.-]{0,127}/"


def raw_string(lark: Lark, shape: Shape, closer: str) -> str:
    """Return an expression for a string that has no escapes, and for the closer that ends it."""
    node, conditions = shape.node, []
    if shape.constants:
        conditions.append(f"({' | '.join(map(quoted, shape.constants))})")
    if "minLength" in node or "maxLength" in node:
        conditions.append(f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/")
    patterns = map(_whole_match, shape.patterns)
    conditions += [f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns if pattern]
    return lark.up_to(conditions, closer)


def writable(shape: Shape, keys: re.Pattern[str]) -> list[Property]:
    """Return the properties whose keys a format can write. None of the others may be required."""
    properties = shape.properties
    for key, _, required in properties:
        if required and not keys.fullmatch(key):
            raise invalid("chat.tools", f"this model's calls cannot hold the required key {key!r}")
    return [each for each in properties if keys.fullmatch(each.key)]


def python_constants(shape: Shape) -> list[str]:
    """Return `True`, `False` or `None`, which many templates write, if a value may be one."""
    values = _PYTHON_CONSTANTS.get(shape.type, ())
    return [quoted(repr(each)) for each in values if each in (shape.constants or values)]


def members(
    lark: Lark,
    shape: Shape,
    colon: str,
    comma: str,
    value: Callable[[Shape], str],
    *,
    sort: bool = False,
) -> str:
    """Return an expression for an object's members, whose keys have no quotes."""
    if others := shape.other_values:
        member = f"{lark.followed_by(lark.terminal(_ANY_KEY), colon)} {value(others)}"
        return f"({member} ({quoted(comma)} {member})*)?"
    properties = writable(shape, BARE_KEY)
    if sort:
        properties.sort(key=lambda each: each.key.lower())
    # These are the members from some place on: with none before them, and after some.
    alone = after_some = ""
    for key, schema, required in reversed(properties):
        member = lark.rule(f"{quoted(key + colon)} {value(schema)}")
        first = f"{member} {after_some}"
        alone = lark.one_of([first] if required else [first, alone])
        after_some = lark.rule(f"({quoted(comma)} {member}){'' if required else '?'} {after_some}")
    return alone


def _whole_match(pattern: str) -> str:
    """Return a pattern for a whole text, or nothing if it has anchors that cannot be taken off."""
    inner = re.sub(r"^\^|(?<!\\)\$\Z", "", pattern)
    if re.search(r"[$^]", _ESCAPE_OR_CLASS.sub("", inner)):
        return ""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    return f"{before}(?:{inner}){'(?s:.*)' if pattern.endswith(inner) else ''}"
