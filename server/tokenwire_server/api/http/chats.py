"""Build a chat from an API's messages, tools and settings for thinking."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from tokenwire_server.api.http.fields import Fields, Int32
from tokenwire_server.api.http.requests import RequestBuilder
from tokenwire_server.core.errors import invalid
from tokenwire_server.core.types import (
    Chat,
    Message,
    Request,
    Role,
    Tool,
    ToolCall,
    ToolChoice,
    ToolMode,
)
from tokenwire_server.preprocess.chat.format import THINKING_SWITCH

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


def text_of(fields: Fields, name: str) -> str:
    """Return a field that is a string, or a list of text parts to join as lines."""
    if not isinstance(fields.peek(name), list):
        return fields.take(name, str) or ""
    return "\n".join(text_of_part(part, part.take("type", str)) for part in fields.objects(name))


def text_of_part(part: Fields, kind: str | None) -> str:
    if kind == "refusal":
        return part.need("refusal", str)
    if kind is not None and kind not in _TEXT_PARTS:
        raise part.unsupported("type", f"is {kind!r}, but this server takes only text")
    return part.need("text", str)


@dataclass
class Turn:
    """A message that may still gain parts."""

    role: Role
    index: int
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    name: str = ""
    tool_call_id: str = ""

    def message(self) -> Message:
        return Message(
            role=self.role,
            content="\n".join(filter(None, self.texts)),
            name=self.name,
            reasoning="\n".join(filter(None, self.thoughts)),
            tool_calls=self.calls,
            tool_call_id=self.tool_call_id,
        )


class ChatBuilder:
    def __init__(self, request: RequestBuilder, messages: str) -> None:
        """`messages` names the API's field for them."""
        self.request, self._body, self._sources = request, request.body, request.sources
        self.turns: list[Turn] = []
        self.tools: list[Tool] = []
        self.tool_choice = ToolChoice()
        self._variables: dict[str, Any] = {}
        self._sources |= {"chat": messages, "chat.tools": "tools"}
        for name in ("tool_choice", "add_generation_prompt", "continue_final_message"):
            self._sources[f"chat.{name}"] = name

    def add_turn(self, role: Role, source: str, *texts: str) -> Turn:
        self.turns.append(turn := Turn(role, len(self.turns), list(texts)))
        self._sources[f"chat.messages[{turn.index}]"] = source
        return turn

    def add_call(self, turn: Turn, call_id: str, name: str, call: Fields, arguments: str) -> None:
        """`arguments` names the field of `call` that holds them."""
        path = f"chat.messages[{turn.index}].tool_calls[{len(turn.calls)}]"
        self._sources |= {path: call.path_of("name"), f"{path}.arguments": call.path_of(arguments)}
        turn.calls.append(ToolCall(id=call_id, name=name, arguments=call.json(arguments) or ""))

    def add_tool(self, name: str, tool: Fields, schema: str) -> None:
        """`schema` names the field of `tool` that holds it."""
        path = f"chat.tools[{len(self.tools)}]"
        self._sources |= {
            path: tool.path_of("name"),
            f"{path}.parameters_json": tool.path_of(schema),
        }
        self.tools.append(
            Tool(
                name=name,
                description=tool.take("description", str) or "",
                parameters_json=tool.json(schema) or "",
                strict=bool(tool.take("strict", bool)),
            )
        )

    def choose_mode(self, word: str) -> None:
        self.tool_choice = ToolChoice(mode=ToolMode[word.upper()])

    def think(self, enabled: bool, source: str) -> None:
        self._set_variable(THINKING_SWITCH, enabled, source)

    def read_effort(self, fields: Fields, name: str) -> None:
        """Few templates know of levels. For the others, any effort turns thinking on."""
        if (effort := fields.take(name, str)) is not None:
            self.think(effort != "none", fields.path_of(name))
            if effort != "none":
                self._set_variable("reasoning_effort", effort, fields.path_of(name))

    def build(self, *, streams: bool, continues: bool = False) -> Request:
        """Read the options that every chat has, which win over the API's own."""
        body, request = self._body, self.request
        body.refuse("chat_template", "only the operator can set it, with --chat-template")
        body.refuse("documents", "is not supported; put them in a message")
        request.read("stopping.max_reasoning_tokens", "thinking_token_budget", Int32)
        request.read_bos(default=False)
        self._read_variables()
        if not self.turns:
            raise invalid(self._sources["chat"], "is required, with at least one message")
        continues = continues or bool(body.take("continue_final_message", bool))
        chat = Chat(
            messages=[turn.message() for turn in self.turns],
            add_generation_prompt=body.take("add_generation_prompt", bool),
            continue_final_message=continues,
            tools=self.tools,
            tool_choice=self.tool_choice,
            template_args_json=msgspec.json.encode(self._variables).decode() * any(self._variables),
        )
        if chat.must_call:  # Agents send their format in every turn, though this one has no text.
            request.unset("constraint")
        # These APIs cannot take a call back, so only one that a grammar guarantees may stream.
        if not (streams and (chat.enforces_tools or request.get("constraint"))):
            request.set("output.stream_tool_calls", False, "stream")
        return request.build(chat=chat)

    def _read_variables(self) -> None:
        if (enabled := self._body.take(THINKING_SWITCH, bool)) is not None:
            self.think(enabled, THINKING_SWITCH)
        given = self._body.object("chat_template_kwargs")
        for name in sorted(self.request.model.template_variables.intersection(given.names())):
            self._set_variable(name, given.take(name, Any), given.path)

    def _set_variable(self, name: str, value: object, source: str) -> None:
        """Clients send these to any model. One that the template never reads changes nothing."""
        if name in self.request.model.template_variables:
            self._variables[name] = value
            self._sources["chat.template_args_json"] = source
            self._sources.setdefault("stopping.max_reasoning_tokens", source)
