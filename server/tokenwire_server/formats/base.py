"""The protocol of a tool or reasoning format: how to detect, render, parse and constrain it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from tokenwire_server.core.types import Chat, ToolCall

# A message or a tool, in the shape that transformers gives to templates.
Entry: TypeAlias = dict[str, Any]

# How a template renders this chat, with its one call, shows the model's format for calls.
TRIAL_NAME, TRIAL_ARGUMENTS, _ID = "look_up", {"word": "quince"}, "a1b2c3d4e"
_PROPERTIES = {"word": {"type": "string", "description": "The word."}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["word"]}
_FUNCTION = {"name": TRIAL_NAME, "description": "Finds a word.", "parameters": _SCHEMA}
_CALL = {"name": TRIAL_NAME, "arguments": TRIAL_ARGUMENTS}
_CALLS = [{"id": _ID, "type": "function", "function": _CALL}]
TRIAL_TOOLS: list[Entry] = [{"type": "function", "function": _FUNCTION}]
TRIAL_MESSAGES: list[Entry] = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "", "tool_calls": _CALLS},
    {"role": "tool", "content": "A fruit.", "tool_call_id": _ID, "name": TRIAL_NAME},
]


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


Piece: TypeAlias = str | Reasoning | ToolCall


class Parser(Protocol):
    def feed(self, text: str, *, last: bool) -> list[Piece]:
        """Return what the text released. The joined pieces never depend on how it was cut."""


@dataclass(frozen=True)
class TemplateProbe:
    """What a chat template shows of its formats."""

    source: str
    hash: str
    trial: str | None  # This is how it writes the trial chat, unless it takes no tools.


@dataclass
class Grammar:
    """A Lark grammar for a whole answer. The rule `body`, if there is one, is its text."""

    rules: dict[str, str]
    tool_arguments: Mapping[str, str]  # For each tool that may be called, this is an expression.
    one_call: bool
    marker_ids: Mapping[str, int]

    def literal(self, text: str) -> str:
        """Spell out a text. A marker that is one token goes by its id, as a special token must."""
        ids = self.marker_ids
        parts = re.split(f"({'|'.join(map(re.escape, ids))})", text) if ids else [text]
        return " ".join(f"<[{ids[p]}]>" if p in ids else quoted(p) for p in parts if p)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Format(Protocol):
    """One family's way to write tool calls or reasoning. It is immutable."""

    @property
    def markers(self) -> tuple[str, ...]:
        """These are the texts that a vocabulary may have as special tokens."""

    @property
    def leading_marker(self) -> str:
        """An answer holds this format only if it starts with this, unless this is empty."""
        return ""

    def detect(self, template: TemplateProbe) -> int:
        """Return how strongly a template points to this format, or 0 if it does not."""

    def render(self, messages: Sequence[Entry], tools: Sequence[Entry]) -> Sequence[Entry]:
        """Write into plain messages what a template that knows no tools would drop."""
        return messages

    def for_chat(self, chat: Chat, prompt: str) -> "Format | None":
        """Return the format as it applies to the answer to a rendered chat, if it does."""

    def parser(self, id_seed: str) -> Parser:
        """Make a parser for one answer. The ids of its calls derive from `id_seed`."""

    def constrain(self, grammar: Grammar) -> None:
        """Add this format's rules around the rule `answer`."""


@dataclass(frozen=True)
class OutputFormat:
    """What one answer may hold besides text. Each format parses what those before it left."""

    formats: Sequence[Format] = ()
    marker_ids: Mapping[str, int] = field(default_factory=dict)  # Only one-token markers have one.
