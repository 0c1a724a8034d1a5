"""Arguments as a tag for each key, as Qwen, GLM, DeepSeek, MiniMax and Kimi write them.

A string stands in its tag as it is, and any other value as JSON or Python. So `2` may be a number
or a string: the tag says which, or else the schema does.
"""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from string import Template
from typing import Any

from tokenwire_server.core.errors import invalid
from tokenwire_server.formats.arguments import plain_json
from tokenwire_server.formats.arguments.base import Arguments, dumps, objects
from tokenwire_server.formats.arguments.literals import PYTHON_READER, escaping, scalar
from tokenwire_server.formats.lark import Lark
from tokenwire_server.formats.reader import PLACEHOLDERS, Emit, Malformed, Reader, Reading
from tokenwire_server.formats.values.collections import Punctuation
from tokenwire_server.formats.values.rules import PYTHON, ValueRules
from tokenwire_server.schemas.dialects import TYPES
from tokenwire_server.schemas.domains import type_of
from tokenwire_server.schemas.graph import Array, Branch, Constants, Number, Object, String, Union
from tokenwire_server.schemas.outline import Outline, may_hold, type_names

_MAY_BE_SCALAR = re.compile(r"\s*+(?:[-\d][\d.eE+-]{0,8192}+|[a-zA-Z]{0,5}+)\s{0,256}+")
_NO_TAG = r"/\s?[^<\s](?s:.*)/"
_OF_TYPE: dict[str, Branch] = {
    "null": Constants([None]),
    "boolean": Constants([True, False]),
    "integer": Number(),
    "number": Number(),
    "string": String(),
    "array": Array([], Union()),
    "object": Object({}, [], []),
}
_MAX_PYTHON_CHARACTERS = 2**14  # A value that was held back is read at once, on the event loop.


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

    def read(self, reader: Reader, outline: Outline, emit: Emit) -> Reading[None]:
        emit("{")
        comma = ""
        while tag := (yield from reader.match(self.opener)):
            if self.opener.endswith("\n"):
                yield from reader.take("\n")
            emit(f"{comma}{dumps(tag['key'])}: ")
            values = self._values(outline, tag)
            if (value := (yield from self._value(reader, values, emit))) and outline.objects[1:]:
                outline = outline.given(tag["key"], _loads(value))
            comma = ", "
        yield from reader.expect(self.end)
        emit("}")

    def rule(self, lark: Lark, arguments: Union) -> str:
        values, marks = ValueRules(lark, PYTHON), Punctuation("", lark.literal(self.end))
        member = partial(self._member_rule, lark, values)
        return lark.one_of(values.members(each, member, marks) for each in objects(arguments))

    def _opener(self, key: str, kind: str) -> str:
        return Template(self.opener).substitute(key=key, type=self.type_words.get(kind))

    def _values(self, outline: Outline, tag: Mapping[str, str]) -> Union:
        """Return what a value may be, by its tag's word for a type or else by the schema."""
        if not self.type_words:
            return outline.values(tag["key"])
        named = (kind for kind, word in self.type_words.items() if word == tag["type"])
        return Union([_OF_TYPE[kind] for kind in named])

    def _value(self, reader: Reader, values: Union, emit: Emit) -> Reading[str]:
        """Emit a value as JSON, and return that too unless it can only be nested."""
        value = _UntypedValue(values, emit)
        if value.may_nest and not value.may_be_string and (yield from reader.sees("{", "[")):
            yield from PYTHON_READER.read(reader, emit)
            if not (yield from reader.sees(*self.unclosed)):
                yield from reader.expect(self.closer)
            return ""
        ends = (self.closer.rstrip(), self.closer.strip(), *self.unclosed)
        # A closer inside a value shows by what follows it.
        while end := (yield from reader.until(ends, value.add)):
            unread = len(end) if end in self.unclosed else 0
            reader.position -= unread
            if (yield from reader.sees(self.opener, self.end)):
                return value.finish()
            reader.position += unread
            value.add(end)
        raise Malformed

    def _member_rule(self, lark: Lark, rules: ValueRules, keys: Branch, values: Union) -> str:
        [key], writable = rules.strings([keys]), PLACEHOLDERS["key"]
        if not isinstance(keys, Constants):
            key = lark.terminal(f"{key} & /{writable.pattern}/")
        elif not writable.fullmatch(name := str(keys.values[0])):
            raise invalid("chat.tools", f"this model's calls cannot hold the key {name!r}")
        # The lexer takes the key and the end of its tag as one terminal.
        before, _, after = self.opener.partition("$key")
        tags = (
            f"{lark.followed_by(key, Template(after).substitute(type=word))} "
            + self._value_rule(lark, rules, branches)
            for word, branches in self._by_type_word(values).items()
        )
        return f"{lark.literal(before)} {lark.one_of(tags)}"

    def _by_type_word(self, values: Union) -> dict[str | None, list[Branch]]:
        groups = defaultdict[str | None, list[Branch]](list)
        for branch in values.branches:
            parts = [branch]
            if isinstance(branch, Constants) and self.type_words:
                parts = [Constants([value]) for value in branch.values]
            for each in parts:
                groups[self.type_words.get(type_names(each).pop())].append(each)
        return groups

    def _value_rule(self, lark: Lark, rules: ValueRules, branches: list[Branch]) -> str:
        """Return an expression for a value and its closer."""
        scalars, others = rules.words_and_numbers(branches)
        nested: list[Branch] = [each for each in branches if isinstance(each, Array | Object)]
        if nested and any(isinstance(each, String) for each in branches):
            # The lexer would take such a value for the string, and never give it back.
            scalars.append(r"/[\[{](?s:.*)/")
        elif nested:
            others.append(rules.any_of(nested))
        ways = [f"{lark.one_of(others)} {lark.literal(self.closer)}"] if others else []
        if scalars := scalars + rules.strings(branches):
            ways.append(lark.up_to(scalars, self.closer))
        if any(isinstance(each, String) and each.is_free for each in branches):
            # As for the parser, a closer that no tag follows is a part of the string.
            return f"{lark.one_of(ways)} {lark.one_of([lark.up_to([_NO_TAG], self.closer)])}*"
        return lark.one_of(ways)


class _UntypedValue:
    """A value that is held back until it can only be a string, or has ended."""

    def __init__(self, values: Union, emit: Emit) -> None:
        self._values, self._emit, branches = values, emit, values.branches
        types = {name for branch in branches for name in type_names(branch)} or {*TYPES}
        self.may_nest, self.may_be_string = bool(types & {"array", "object"}), "string" in types
        self._is_string = all(isinstance(each, String) for each in branches) and bool(branches)
        self._listed = Union([each for each in branches if isinstance(each, Constants)])
        self._held: str | None = ""
        self._streamed: list[str] = []

    def add(self, text: str) -> None:
        if self._held is not None:
            self._held += text
            is_nested = self.may_nest and self._held.lstrip().startswith(("{", "["))
            if not self._is_string and (is_nested or _MAY_BE_SCALAR.fullmatch(self._held)):
                return
            text, self._held = self._held, None
            self._emit('"')
        self._streamed.append(text)
        escaping(self._emit)(text)

    def finish(self) -> str:
        """Emit the rest, and return the whole. A text that is no other value is a string."""
        if (text := self._held) is None:
            self._emit('"')
            return dumps("".join(self._streamed))
        is_listed = self._listed.branches and may_hold(self._listed, text)
        value = None if is_listed else _as_json(text.strip())
        if value is None or (self.may_be_string and not may_hold(self._values, _loads(value))):
            value = dumps(text)
        self._emit(value)
        return value


def _loads(value: str) -> object:
    with suppress(ValueError, RecursionError):  # Python refuses to read a very long integer.
        return json.loads(value)
    return value


def _as_json(text: str) -> str | None:
    if not text.startswith(("{", "[")):
        return scalar(text)
    with suppress(Malformed):
        plain_json.check(text)
        return text
    reader, parts = Reader(), list[str]()
    reader.append(text[:_MAX_PYTHON_CHARACTERS], last=True)
    try:
        next(PYTHON_READER.read(reader, parts.append), None)
    except Malformed:
        return None
    return "".join(parts) if reader.position == len(text) else None
