"""Find tool calls in text that arrives in pieces.

A call is released whole, once its JSON closes. Only then is it known to be well formed, and one
that is not must come back as text.
"""

import base64
import hashlib
import json
import re
from collections.abc import Callable, Container, Iterator
from typing import TYPE_CHECKING, NoReturn

from tokenwire_server.core.stops import StopMatcher
from tokenwire_server.core.types import ToolCall
from tokenwire_server.formats.base import Piece

if TYPE_CHECKING:
    from tokenwire_server.formats.json_calls import JsonCallFormat

_LONGEST_HEAD = 256
_LONGEST_BLOCK = 2**19  # The characters that one token releases must fit in one message.
_ID_CHARACTERS = 9  # Mistral's templates take no other length.
_SEPARATOR = re.compile(r"[\s,:]*")
_NAME_FIRST = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_ARGUMENT_KEYS = ("arguments", "parameters")


class JsonCallParser:
    """Each state is a method that takes text and returns what it left for the next state."""

    def __init__(self, syntax: "JsonCallFormat", id_seed: str) -> None:
        self._count = 0
        self._syntax, self._id_seed = syntax, id_seed
        self._opener = StopMatcher([syntax.opener])
        self._state: Callable[[str], str] = self._at_start if syntax.bare else self._in_text
        self._released: list[Piece] = []
        # These three are held back, in this order.
        self._opening = ""
        self._head = ""
        self._value: list[str] = []
        self._depth, self._in_string, self._escaped = 0, False, False
        self._closer = ""

    def feed(self, text: str, *, last: bool) -> list[Piece]:
        while text:
            text = self._state(text)
        if last:
            self._give_up()
            self._released.append(self._opener.finish())
        released, self._released = self._released, []
        return released

    def _at_start(self, text: str) -> str:
        return self._until_value(text, "{", only_space=True)

    def _in_text(self, text: str) -> str:
        released, opener = self._opener.feed(text)
        self._released.append(released)
        if not opener:
            return ""
        self._opening, self._state = opener, self._in_head
        return self._opener.after_match

    def _in_head(self, text: str) -> str:
        name_first = not self._syntax.tail
        return self._until_value(text, "{" if name_first else "{[", only_space=not name_first)

    def _until_value(self, text: str, brackets: str, *, only_space: bool) -> str:
        if text[0] in brackets:
            self._state = self._in_value
        elif (text[0].isspace() or not only_space) and len(self._head) < _LONGEST_HEAD:
            self._head += text[0]
            return text[1:]
        else:
            self._give_up()
        return text

    def _in_value(self, text: str) -> str:
        for place, character in enumerate(text):
            # After a tag outside a string, or a new line inside one, the JSON will never close.
            breaks = character == ("\n" if self._in_string else "<")
            if breaks or len(self._value) >= _LONGEST_BLOCK:
                self._give_up()
                return text[place:]
            self._value.append(character)
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            else:
                self._in_string = character == '"'
                self._depth += (character in "{[") - (character in "}]")
                if not self._depth:
                    self._end_block()
                    return text[place + 1 :]
        return ""

    def _after_block(self, text: str) -> str:
        """Drop the closer, if there is one, and the space around it."""
        text = (self._opening + text).lstrip(" \n\r\t;" if self._syntax.bare else None)
        self._opening = ""
        if self._closer and text.startswith(self._closer):
            text, self._closer = text.removeprefix(self._closer), ""
        elif self._closer.startswith(text):
            self._opening, text = text, ""
        else:
            self._state = self._at_start if self._syntax.bare else self._in_text
        return text

    def _end_block(self) -> None:
        calls = _read_calls(self._head, "".join(self._value), self._syntax.tools)
        if calls is None:
            self._give_up()
            return
        for name, arguments in calls:
            digest = hashlib.sha256(f"{self._id_seed} {self._count}".encode()).digest()
            call_id = base64.b32encode(digest)[:_ID_CHARACTERS].decode().lower()
            self._released.append(ToolCall(self._count, call_id, name, arguments))
            self._count += 1
        self._forget()
        self._closer, self._state = self._syntax.closer, self._after_block

    def _give_up(self) -> None:
        self._released.append(self._opening + self._head + "".join(self._value))
        self._forget()
        self._state = self._in_text

    def _forget(self) -> None:
        self._opening, self._head, self._value = "", "", []
        self._depth, self._in_string, self._escaped = 0, False, False


def _read_calls(head: str, value: str, tools: Container[str]) -> list[tuple[str, str]] | None:
    """Return each call's name and its arguments as written, or `None` if any is malformed.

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
    """Yield the source of a valid list's items, or of an object's keys and values in turn.
    Parsing and writing them again would round their numbers."""
    end = 1
    while (gap := _SEPARATOR.match(text, end)) and gap.end() < len(text) - 1:
        end = _DECODER.raw_decode(text, gap.end())[1]
        yield text[gap.end() : end]


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_int=str, parse_float=str)
