"""Arguments as a tag for each key, as Qwen, GLM, DeepSeek, MiniMax and Kimi write them.

A string stands in its tag as it is, and any other value as JSON or Python. So `2` may be a number
or a string: the tag says which, or else the schema does.
"""

import re
from collections import defaultdict
from collections.abc import Container, Mapping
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
from tokenwire_server.schemas.domains import type_of
from tokenwire_server.schemas.graph import Array, Branch, Constants, Object, String, Union
from tokenwire_server.schemas.schema import MemberTypes, ValueTypes, type_names

_NESTED = frozenset({"object", "array"})
_MAY_BE_SCALAR = re.compile(r"\s*+(?:[-\d][\d.eE+-]{0,8192}+|[a-zA-Z]{0,5}+)\s{0,256}+")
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

    def rule(self, lark: Lark, arguments: Union) -> str:
        values, marks = ValueRules(lark, PYTHON), Punctuation("", lark.literal(self.end))
        member = partial(self._member_rule, lark, values)
        return lark.one_of(values.members(each, member, marks) for each in objects(arguments))

    def _opener(self, key: str, kind: str) -> str:
        return Template(self.opener).substitute(key=key, type=self.type_words.get(kind))

    def _value(self, reader: Reader, allowed: ValueTypes, emit: Emit) -> Reading[None]:
        may_be_string = "string" in allowed.names or allowed.strings
        if not may_be_string and allowed.names & _NESTED and (yield from reader.sees("{", "[")):
            yield from PYTHON_READER.read(reader, emit)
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
        return lark.one_of(ways)


class _UntypedValue:
    """A value that is held back until it can only be a string, or has ended."""

    def __init__(self, allowed: ValueTypes, emit: Emit) -> None:
        self._types, self._strings, self._emit = allowed.names, allowed.strings, emit
        self._held: str | None = ""

    def add(self, text: str) -> None:
        if self._held is not None:
            self._held += text
            may_nest = self._types & _NESTED and self._held.lstrip().startswith(("{", "["))
            if self._types != {"string"} and (may_nest or _MAY_BE_SCALAR.fullmatch(self._held)):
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
    reader.append(text[:_MAX_PYTHON_CHARACTERS], last=True)
    try:
        next(PYTHON_READER.read(reader, parts.append), None)
    except Malformed:
        return None
    return "".join(parts) if reader.position == len(text) else None


def _type(value: str, allowed: Container[str]) -> str:
    kinds = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
    is_whole = value.lstrip("-").isdigit() or "string" not in allowed
    return kinds.get(value[0], "integer" if is_whole and "number" not in allowed else "number")
