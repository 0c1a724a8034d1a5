"""Read the calls in one whole block of JSON."""

import json
import re
from collections.abc import Container, Iterator
from typing import NoReturn

_SEPARATOR = re.compile(r"[\s,:]*")
_NAME_FIRST = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_ARGUMENT_KEYS = ("arguments", "parameters")


def read_calls(head: str, value: str, tools: Container[str]) -> list[tuple[str, str]] | None:
    """Each call's name and its arguments as they were written; `None` if any is malformed.

    `head` is what stands between the opener and `value`.
    """
    try:
        _DECODER.decode(value)
        if head.strip():
            named = _NAME_FIRST.fullmatch(head)
            calls = [(named[1] if named else "", value)]
        else:
            calls = list(map(_call, _parts(value) if value[0] == "[" else [value]))
    except (ValueError, RecursionError):
        return None
    return calls if all(name in tools and given[0] == "{" for name, given in calls) else None


def _call(text: str) -> tuple[str, str]:
    if text[0] != "{":
        raise ValueError("not an object")
    parts = _parts(text)
    members = {json.loads(key): value for key, value in zip(parts, parts, strict=True)}
    name = json.loads(members.pop("name", "null"))
    arguments = [members.pop(key) for key in _ARGUMENT_KEYS if key in members]
    if not isinstance(name, str) or len(arguments) > 1 or members.keys() - {"id", "type"}:
        raise ValueError("it holds what a call has no place for")
    return name, arguments[0] if arguments else "{}"


def _parts(text: str) -> Iterator[str]:
    """The source of a valid list's items, or of an object's keys and values in turn. Parsing and
    writing them again would round their numbers."""
    end = 1
    while (gap := _SEPARATOR.match(text, end)) and gap.end() < len(text) - 1:
        end = _DECODER.raw_decode(text, gap.end())[1]
        yield text[gap.end() : end]


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_int=str, parse_float=str)
