"""A chat in the shape that transformers gives to templates."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import count, groupby
from typing import Any, Self, TypeAlias

from tokenwire_server.core.errors import invalid
from tokenwire_server.core.types import Chat, Message, Part, Tool, ToolCall
from tokenwire_server.preprocess.json_fields import parse_object

Entry: TypeAlias = dict[str, Any]  # This is a message, a call or a tool.

INSTRUCTION_ROLES = ("system", "developer")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates do not agree on one.
# A message's content is always a string, in which one character stands in for each image. No
# request can hold such a character, since it is a lone surrogate.
IMAGE_STAND_IN = re.compile("([\udc00-\udcff])")
_FIRST_STAND_IN = 0xDC00


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    messages: Sequence[Entry]
    now: datetime  # The template's clock shows this.
    tools: Sequence[Entry] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # The stand-ins replace this in what the template writes for an image, or else all of that.
    image_marker: str = ""
    cache_partition: str = ""  # What is remembered of its tools serves only this partition.

    @classmethod
    def of(cls, chat: Chat, now: datetime, cache_partition: str) -> Self:
        stand_ins = map(chr, count(_FIRST_STAND_IN))
        messages = [
            _message(f"chat.messages[{index}]", message, stand_ins)
            for index, message in enumerate(chat.messages)
        ]
        tools = [_tool(f"chat.tools[{i}].parameters_json", t) for i, t in enumerate(chat.tools)]
        opens_turn = chat.add_generation_prompt is not False and not chat.continue_final_message
        return cls(
            messages=messages,
            now=now,
            tools=tools if chat.may_call else [],
            variables=parse_object("chat.template_args_json", chat.template_args_json or "{}"),
            add_generation_prompt=opens_turn,
            continue_final_message=chat.continue_final_message,
            cache_partition=cache_partition,
        )

    def with_own_values(self, change: Callable[[Any], Any]) -> Self:
        """Change all that the caller wrote. Roles and the entries' own keys are not among that."""

        def changed(entry: Entry) -> Entry:
            return {key: value_of(key, value) for key, value in entry.items()}

        def value_of(key: str, value: Any) -> Any:
            if key == "tool_calls":
                return list(map(changed, value))
            if key == "function":
                return changed(value)
            return value if key in ("role", "type") else change(value)

        # A template may build a token from a variable that is one word, such as a language.
        words = {k: v for k, v in self.variables.items() if isinstance(v, str) and v.isidentifier()}
        return replace(
            self,
            messages=list(map(changed, self.messages)),
            tools=list(map(changed, self.tools)),
            variables={name: change(value) for name, value in self.variables.items()} | words,
        )

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(
            m["role"] == "tool" or "tool_calls" in m for m in self.messages
        )


def image_index(stand_in: str) -> int:
    return ord(stand_in) - _FIRST_STAND_IN


def opening_length(messages: Sequence[Entry]) -> int:
    """Count the instructions that the messages start with."""
    others = (i for i, message in enumerate(messages) if message["role"] not in INSTRUCTION_ROLES)
    return next(others, len(messages))


def call_entry(call_id: str, name: str, arguments: Mapping[str, Any]) -> Entry:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_entry(name: str, description: str, schema: Mapping[str, Any]) -> Entry:
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def _message(field: str, message: Message, stand_ins: Iterator[str]) -> Entry:
    calls = [_call(f"{field}.tool_calls[{i}]", call) for i, call in enumerate(message.tool_calls)]
    optional = {
        "name": message.name,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        **dict.fromkeys(REASONING_KEYS, message.reasoning),
    }
    # Templates test whether a key is defined, so what is unset must be absent.
    present = {key: value for key, value in optional.items() if value}
    content = message.content or "".join(_runs(message.parts, stand_ins))
    return {"role": message.role.name.lower(), "content": content} | present


def _runs(parts: Sequence[Part], stand_ins: Iterator[str]) -> Iterator[str]:
    for are_texts, run in groupby(parts, lambda part: not part.image):
        if are_texts:
            yield "\n".join(part.text or "" for part in run)
        else:
            yield from (next(stand_ins) for _ in run)


def _call(field: str, call: ToolCall) -> Entry:
    arguments = parse_object(f"{field}.arguments", call.arguments or "{}")
    return call_entry(call.id, call.name, arguments)


def _tool(field: str, tool: Tool) -> Entry:
    schema = parse_object(field, tool.parameters_json or "{}")
    if schema.get("type", "object") != "object":
        raise invalid(field, "must describe an object")
    return tool_entry(tool.name, tool.description, schema or {"type": "object", "properties": {}})
