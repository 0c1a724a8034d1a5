"""Arguments as a tag for each key, as Qwen, GLM, DeepSeek, MiniMax and Kimi write them.

A string stands in its tag as it is, and any other value as JSON or Python. So `2` may be a number
or a string: the tag says which, or else the schema does.
"""

from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from string import Template
from typing import Any

from tokenwire_server.formats.arguments import plain_json
from tokenwire_server.formats.arguments.base import Arguments, dumps
from tokenwire_server.formats.arguments.literals import PYTHON, escaping, scalar
from tokenwire_server.formats.arguments.shapes import (
    NESTED,
    MemberTypes,
    Shape,
    ValueTypes,
    type_of,
)
from tokenwire_server.formats.arguments.values import python_constants, raw_string, writable
from tokenwire_server.formats.lark import Lark
from tokenwire_server.formats.reader import PLACEHOLDERS, Emit, Malformed, Reader, Reading

_LONGEST_SCALAR = 64
_LONGEST_PYTHON = 2**14  # A value that was held back is read at once, on the event loop.


@dataclass(frozen=True, kw_only=True)
class TaggedArguments(Arguments):
    """Each argument is `opener`, its value and `closer`, and `end` follows the last.

    A newline that `opener` ends with, or `closer` starts with, is no part of the value.
    """

    opener: str
    closer: str
    end: str
    unclosed: tuple[str, ...] = ()  # These end a value whose closer the model has left out.
    # If the opener has a `$type`, this gives its word for each of JSON Schema's types.
    type_words: Mapping[str, str] = field(default_factory=dict)

    @property
    def needs_types(self) -> bool:
        return not self.type_words

    @property
    def literals(self) -> tuple[str, ...]:
        return self.opener, self.closer, self.end

    def write(self, arguments: Mapping[str, Any]) -> str:
        tags = (
            self._opener(key, type_of(value)) + (value if isinstance(value, str) else dumps(value))
            for key, value in arguments.items()
        )
        return "".join(tag + self.closer for tag in tags) + self.end

    def read(self, reader: Reader, types: MemberTypes, emit: Emit) -> Reading[None]:
        emit("{")
        comma = ""
        while tag := (yield from reader.match(self.opener)):
            if self.opener.endswith("\n"):
                yield from reader.take("\n")
            emit(f"{comma}{dumps(tag['key'])}: ")
            named = frozenset(k for k, word in self.type_words.items() if word == tag.get("type"))
            allowed = ValueTypes(named) if named else types.declared.get(tag["key"], types.others)
            yield from self._value(reader, allowed, emit)
            comma = ", "
        yield from reader.expect(self.end)
        emit("}")

    def rule(self, lark: Lark, shape: Shape) -> str:
        objects = (each for each in shape.alternatives if each.type == "object")
        members = (" ".join(self._members(lark, each)) for each in objects)
        return f"{lark.one_of(members)} {lark.literal(self.end)}"

    def _opener(self, key: str, kind: str) -> str:
        return Template(self.opener).substitute(key=key, type=self.type_words.get(kind))

    def _value(self, reader: Reader, allowed: ValueTypes, emit: Emit) -> Reading[None]:
        types = allowed.names
        if "string" not in types and types & NESTED and (yield from reader.sees("{", "[")):
            yield from PYTHON.read(reader, emit)
            if not (yield from reader.sees(*self.unclosed)):
                yield from reader.expect(self.closer)
            return
        value = _UntypedValue(allowed, emit)
        ends = (self.closer.rstrip(), self.closer.strip(), *self.unclosed)
        # A closer inside a value shows by what follows it.
        while end := (yield from reader.until(ends, value.add)):
            unread = len(end) if end in self.unclosed else 0
            reader.position -= unread
            if (yield from reader.sees(self.opener, self.end)):
                value.finish()
                return
            reader.position += unread
            value.add(end)
        raise Malformed

    def _members(self, lark: Lark, shape: Shape) -> Iterator[str]:
        for key, value, required in writable(shape, PLACEHOLDERS["key"]):
            yield lark.one_of(self._tags(lark, key, value)) + ("" if required else "?")
        if others := shape.other_values:
            # The lexer takes the key and the end of its tag as one terminal.
            before, _, after = self.opener.partition("$key")
            key = lark.terminal(r'/[^<>"\n]{1,256}/')
            tags = [
                f"{lark.literal(before)} {lark.followed_by(key, rest)} {value}"
                for kind, value in self._values(lark, others)
                for rest in [Template(after).substitute(type=self.type_words.get(kind))]
            ]
            yield f"{lark.one_of(tags)}*"

    def _tags(self, lark: Lark, key: str, shape: Shape) -> Iterator[str]:
        for kind, value in self._values(lark, shape):
            yield f"{lark.literal(self._opener(key, kind))} {value}"

    def _values(self, lark: Lark, shape: Shape) -> Iterator[tuple[str, str]]:
        """Yield each type that a value may have, and an expression for it and its closer."""
        closer = lark.literal(self.closer)
        for each in shape.alternatives:
            if each.type == "string":
                yield each.type, raw_string(lark, each, self.closer)
            else:
                forms = [lark.json(each.standalone), *python_constants(each)]
                yield each.type, f"{lark.one_of(forms)} {closer}"


class _UntypedValue:
    """It holds a value back until that can only be a string, or has ended."""

    def __init__(self, allowed: ValueTypes, emit: Emit) -> None:
        self._types, self._strings, self._emit = allowed.names, allowed.strings, emit
        self._held: str | None = ""

    def add(self, text: str) -> None:
        if self._held is not None:
            self._held += text
            start = self._held.lstrip()[: _LONGEST_SCALAR + 1]
            may_nest = self._types & NESTED and start.startswith(("{", "["))
            if self._types != {"string"} and (may_nest or len(start) <= _LONGEST_SCALAR):
                return
            text, self._held = self._held, None
            self._emit('"')
        escaping(self._emit)(text)

    def finish(self) -> None:
        """A text that is no value of another allowed type is a string, whatever the schema says."""
        if self._held is None:
            self._emit('"')
            return
        value = None if self._held in self._strings else _as_json(self._held.strip())
        self._emit(
            value if value and _type(value, self._types) in self._types else dumps(self._held)
        )


def _as_json(text: str) -> str | None:
    if not text.startswith(("{", "[")):
        return scalar(text)
    with suppress(Malformed):
        plain_json.check(text)
        return text
    reader, parts = Reader(), list[str]()
    reader.append(text[:_LONGEST_PYTHON], last=True)
    try:
        next(PYTHON.read(reader, parts.append), None)
    except Malformed:
        return None
    return "".join(parts) if reader.position == len(text) else None


def _type(value: str, allowed: Container[str]) -> str:
    kinds = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
    is_whole = value.lstrip("-").isdigit() or "string" not in allowed
    return kinds.get(value[0], "integer" if is_whole and "number" not in allowed else "number")
