"""Mark each part of a caller's own messages and tools, to see which of them a template prints.

A search for the parts themselves would not do: a template escapes them, and has words of its own.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple, Self

from tokenwire_server.preprocess.chat.conversation import Conversation, Entry, call_entry
from tokenwire_server.preprocess.chat.tool_forms import BRANCHES, DEFINITIONS, with_subschemas

_MARK = re.compile(r"Part(\d+)Mark")


class Part(NamedTuple):
    field: str
    what: str


DESCRIPTION = Part("chat.tools", "the tools")
_SCHEMA = Part("chat.tools", "a part of a tool's schema")


class _MarkedKey(str):
    """A key that prints with a mark, and that a template still finds equal to the key itself."""

    key: str

    def __new__(cls, key: str, mark: str) -> Self:
        marked = super().__new__(cls, mark + key)
        marked.key = key
        return marked

    def __eq__(self, other: object) -> bool:
        return other == self.key

    def __ne__(self, other: object) -> bool:
        return other != self.key

    def __hash__(self) -> int:
        return hash(self.key)


class Marks:
    """A conversation with a mark in each of its parts."""

    def __init__(self, chat: Conversation) -> None:
        self.parts: list[Part] = []  # A mark holds its part's index.
        messages = [self._message(f"chat.messages[{i}]", m) for i, m in enumerate(chat.messages)]
        self.chat = replace(chat, messages=messages, tools=list(map(self._tool, chat.tools)))

    def lost(self, rendered: str) -> list[Part]:
        found = set(_MARK.findall(rendered))
        return [part for index, part in enumerate(self.parts) if str(index) not in found]

    def _new(self, part: Part) -> str:
        self.parts.append(part)
        return f"Part{len(self.parts) - 1}Mark"

    def _message(self, field: str, message: Entry) -> Entry:
        message, role = dict(message), message["role"]
        if message["content"].strip():
            part = Part(field, f"this {role} message's content")
            # A template may take the start of the model's own message for reasoning, and drop it.
            start = "" if role == "assistant" else self._new(part)
            message["content"] = start + message["content"] + self._new(part)
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                self._call(Part(f"{field}.tool_calls[{i}]", "this call"), call)
                for i, call in enumerate(calls)
            ]
        return message

    def _call(self, part: Part, call: Entry) -> Entry:
        function = call["function"]
        arguments = self._value(part, function["arguments"])
        return call_entry(call["id"], function["name"] + self._new(part), arguments)

    def _value(self, part: Part, value: Any) -> Any:
        if isinstance(value, dict):
            # Some formats write a null argument by leaving it out.
            return {
                key if each is None else _MarkedKey(key, self._new(part)): self._value(part, each)
                for key, each in value.items()
            }
        if isinstance(value, list):
            return [self._value(part, each) for each in value]
        return value + self._new(part) if isinstance(value, str) else value

    def _tool(self, tool: Entry) -> Entry:
        function = tool["function"]
        marked = {
            "description": function["description"] + self._new(DESCRIPTION),
            "parameters": self._schema(function["parameters"]),
        }
        return tool | {"function": function | marked}

    def _schema(self, schema: Any) -> Any:
        """Mark each property with its description, and each value, branch and definition."""
        if not isinstance(schema, dict):
            return schema
        node = with_subschemas(schema, self._schema)
        if isinstance(properties := node.get("properties"), dict):
            node["properties"] = {
                _MarkedKey(name, self._new(_SCHEMA)): self._described(each, if_given=True)
                for name, each in properties.items()
            }
        if isinstance(values := node.get("enum"), list):
            node["enum"] = [None if each is None else self._new(_SCHEMA) for each in values]
        if "const" in node:
            node["const"] = self._new(_SCHEMA)
        for keyword in BRANCHES:
            if isinstance(branches := node.get(keyword), list):
                node[keyword] = [self._described(each) for each in branches]
        for keyword in DEFINITIONS:
            if isinstance(named := node.get(keyword), dict):
                node[keyword] = {name: self._described(each) for name, each in named.items()}
        return node

    def _described(self, schema: Any, *, if_given: bool = False) -> Any:
        if not isinstance(schema, dict) or (if_given and not schema.get("description")):
            return schema
        return schema | {"description": self._new(_SCHEMA)}
