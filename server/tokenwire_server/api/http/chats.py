"""Build a chat from an API's messages, tools and settings for thinking."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from tokenwire_server.api.http.content import Item
from tokenwire_server.api.http.fields import Fields, Int32
from tokenwire_server.api.http.requests import RequestBuilder
from tokenwire_server.core.errors import invalid
from tokenwire_server.core.types import (
    Chat,
    Image,
    Message,
    Part,
    Request,
    Role,
    Tool,
    ToolCall,
    ToolChoice,
    ToolMode,
)
from tokenwire_server.preprocess.chat.format import THINKING_SWITCH


@dataclass
class Turn:
    """A message that may still gain parts."""

    role: Role
    index: int
    content: list[Item] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    name: str = ""
    tool_call_id: str = ""

    def message(self, sources: dict[str, str]) -> Message:
        """Return the message, and note in `sources` where each of its images came from."""
        parts: list[Part] = []
        for item in filter(None, self.content):
            if isinstance(item, str):
                parts.append(Part(text=item))
            else:
                data, sources[f"chat.messages[{self.index}].parts[{len(parts)}].image"] = item
                parts.append(Part(image=Image(data)))
        texts = [part.text for part in parts if part.text]
        has_images = len(texts) < len(parts)
        return Message(
            role=self.role,
            content="" if has_images else "\n".join(texts),
            parts=parts if has_images else (),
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

    def add_turn(self, role: Role, source: str, *content: Item) -> Turn:
        self.turns.append(turn := Turn(role, len(self.turns), list(content)))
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
            messages=[turn.message(self._sources) for turn in self.turns],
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
