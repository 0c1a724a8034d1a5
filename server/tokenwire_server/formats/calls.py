"""How a family of models writes tool calls."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from string import Template
from typing import Any

from tokenwire_server.formats.arguments.base import Arguments
from tokenwire_server.formats.arguments.plain_json import JsonArguments
from tokenwire_server.formats.lark import GAP, SPACE, Lark, quoted
from tokenwire_server.schemas.graph import Union

_PUNCTUATION = re.compile(r"\s*([{}:,\]])\s*|\s+")
_UP_TO_NAME = r'/\{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*/'


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A block is `opener`, `before`, one call or more, `after` and `closer`.

    A call is `head`, its arguments and `tail`. A head has the tool's `$name`, and may have the
    call's `$index` or `$id`. The parser takes any whitespace. The grammar does too where calls are
    JSON or a list, and otherwise only before JSON arguments and after a block.
    """

    opener: str
    before: str = ""
    head: str
    arguments: Arguments = field(default_factory=JsonArguments)
    tail: str = ""
    after: str = ""
    closer: str = ""
    joint: str | None = None  # It joins two calls, unless each has a block of its own.
    between: str | None = None  # It joins two blocks, unless an answer has only one.
    listed: bool = False  # The calls stand in square brackets.
    last_bracket: str = "]"
    is_json: bool = False  # A call is one JSON object, whose keys the parser takes in any order.
    other_heads: tuple[str, ...] = ()  # A model may write these too.
    bare: bool = False  # A block that starts a message needs no opener or closer.
    inner_opener: str = ""  # A block whose opener the model has left out starts with this.
    first_index: int = 0
    history_id: str = ""  # The model expects each call of a history to have an id of this form.
    # A template that shows no call of its own is known by one of these texts, or by its hash.
    signs: tuple[str, ...] = ()

    @property
    def literals(self) -> tuple[str, ...]:
        """These texts hold all the markers."""
        block = (self.opener, self.before, self.after, self.closer)
        return (*block, *self.heads, self.tail, *self.arguments.literals)

    @property
    def heads(self) -> tuple[str, ...]:
        return self.head, *self.other_heads

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """Write calls, each of which has a `name` and `arguments`."""
        start, joint, end = self._delimiters(self.bare)
        calls = (
            self._head(each["name"], index) + self.arguments.write(each["arguments"]) + self.tail
            for index, each in enumerate(functions)
        )
        return start + ("\n" if joint is None else joint).join(calls) + end

    def bare_starts(self, names: Sequence[str]) -> list[str]:
        """Return terminals for what a text may not start with, lest it be read as a bare call."""
        if self.is_json:
            known = " | ".join(quoted(f'"{name}"') for name in names)
            return [f"{_UP_TO_NAME} ({known})"] if self.bare else []
        start = self._delimiters(bare=True)[0]
        return [quoted(start + self._head(name, 0)) for name in names if self.bare]

    def rule(self, lark: Lark, tools: Mapping[str, Union], *, bare: bool, one: bool) -> str:
        """Return an expression for the calls of an answer, from after their first opener."""
        syntax = self._with_gaps() if self.is_json or self.listed else self
        start, joint, end = syntax._delimiters(bare)
        arguments = {name: lark.rule(self.arguments.rule(lark, tools[name])) for name in tools}

        def call(lead: str) -> str:
            heads = ((syntax._head_rule(lark, lead, name), name) for name in tools)
            return lark.one_of(f"{head} {arguments[name]}" for head, name in heads)

        first = call(start if bare else start.removeprefix(self.opener))
        last = lark.literal((syntax.tail + end).rstrip(GAP))
        if one or joint is None:
            calls = f"{first} {last}"
        elif self.between is None:
            calls = f"{first} {call(syntax.tail + joint)}* {last}"
        else:
            # The space after a block is a lexeme of its own, so that it commits to no next block.
            mark = f"({quoted(self.between.strip())} {SPACE})?" if self.between.strip() else ""
            calls = f"{first} {last} ({SPACE} {mark} {call(start.lstrip(GAP))} {last})*"
        return lark.rule(f"{calls} {SPACE}")

    def _with_gaps(self) -> "CallFormat":
        def spaced(text: str) -> str:
            return GAP + _PUNCTUATION.sub(rf"{GAP}\1{GAP}", text)

        joint = ", " if self.listed else self.joint
        return replace(
            self,
            before=spaced(self.before),
            head=spaced(self.head),
            other_heads=tuple(map(spaced, self.other_heads)),
            tail=spaced(self.tail),
            joint=joint and spaced(joint),
            last_bracket=spaced(self.last_bracket),
            after=spaced(self.after),
        )

    def _delimiters(self, bare: bool) -> tuple[str, str | None, str]:
        """Return what stands before the first call, between two calls, and after the last."""
        opener, closer = ("", "") if bare else (self.opener, self.closer)
        start, end = opener + self.before, self.after + closer
        if self.listed:
            return f"{start}[", self.joint or ", ", self.last_bracket + end
        if self.between is None:
            return start, self.joint, end
        return start, end + self.between + start, end

    def _head(self, name: str, place: int) -> str:
        index = self.first_index + place
        return Template(self.head).substitute(name=name, index=index, id=f"call{index}")

    def _head_rule(self, lark: Lark, lead: str, name: str) -> str:
        free = {"$index": "/[0-9]{1,3}/", "$id": "/[a-zA-Z0-9_-]{1,64}/"}
        gap, heads = GAP * isinstance(self.arguments, JsonArguments), []
        for head in self.heads:
            text = lead + Template(head).safe_substitute(name=name, type="commentary") + gap
            parts = re.split(r"(\$index|\$id)", text)
            heads.append(" ".join(free.get(part) or lark.literal(part) for part in parts))
        return lark.one_of(heads)
