"""Build a chat from an API's messages, tools and settings for thinking."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from tokenwire_server.api.http.content import Item, images_of, text_of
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

REASONING_FIELDS = ("reasoning", "reasoning_content")  # Clients know one or the other.


def is_function(tool: Fields) -> bool:
    """Tell a tool that the caller runs, even one with a wrong `type`, from a vendor's own."""
    is_described = "function" in tool or "input_schema" in tool
    is_described |= "name" in tool and "parameters" in tool
    return is_described or str(tool.peek("type")).lower() == "function" or "type" not in tool


def function_of(entry: Fields, *other_types: str) -> Fields:
    """Return the fields of the function that a tool, a choice or a call is about."""
    entry.word("type", "function", *other_types, default="function")
    if "function" not in entry:
        return entry
    function = entry.object("function")
    function.adopt(entry, "description", "parameters", "strict")  # Callers leave these outside.
    return function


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
        self.shows_reasoning = True
        self._variables: dict[str, Any] = {}
        self._sources |= {"chat": messages, "chat.tools": "tools"}
        for name in ("tool_choice", "add_generation_prompt", "continue_final_message"):
            self._sources[f"chat.{name}"] = name
        self._body.rename("system", "instructions")
        if system := text_of(self._body, "system"):
            self.add_turn(Role.SYSTEM, self._body.path_of("system"), system)

    def add_turn(self, role: Role, source: str, *content: Item) -> Turn:
        self.turns.append(turn := Turn(role, len(self.turns), list(content)))
        self._sources[f"chat.messages[{turn.index}]"] = source
        return turn

    def read_beside_content(self, message: Fields) -> None:
        """Give the last turn what a message of any API may hold beside its content."""
        turn = self.turns[-1]
        message.refuse("function_call", "is not supported; use tools and tool_calls")
        message.refuse("tool_calls", "is only for chat completions")
        message.refuse("audio", "is not supported")
        message.rename("name", "tool_name")
        turn.name = message.take("name", str) or turn.name
        turn.content[:0] = images_of(message)
        thoughts = (message.take(name, str) or "" for name in (*REASONING_FIELDS, "thinking"))
        turn.thoughts += dict.fromkeys(thoughts)

    def add_call(self, turn: Turn, call_id: str, name: str, call: Fields, arguments: str) -> None:
        """`arguments` names the field of `call` that holds them."""
        path = f"chat.messages[{turn.index}].tool_calls[{len(turn.calls)}]"
        self._sources |= {path: call.path_of("name"), f"{path}.arguments": call.path_of(arguments)}
        turn.calls.append(ToolCall(id=call_id, name=name, arguments=call.json(arguments) or ""))

    def add_tool(self, name: str, tool: Fields) -> None:
        tool.rename("parameters", "input_schema", "inputSchema", "arguments")
        path = f"chat.tools[{len(self.tools)}]"
        self._sources |= {
            path: tool.path_of("name"),
            f"{path}.parameters_json": tool.path_of("parameters"),
        }
        self.tools.append(
            Tool(
                name=name,
                description=tool.take("description", str) or "",
                parameters_json=tool.json("parameters") or "",
                strict=bool(tool.take("strict", bool)),
            )
        )

    def choose_mode(self, word: str) -> None:
        self.tool_choice = ToolChoice(mode=ToolMode[word.upper()])

    def read_effort(self, fields: Fields, name: str) -> None:
        """Few templates know of levels. For the others, any effort turns thinking on."""
        if (effort := fields.take(name, str)) is not None:
            self._set_variable(THINKING_SWITCH, effort != "none", fields.path_of(name))
            if effort != "none":
                self._set_variable("reasoning_effort", effort, fields.path_of(name))

    def build(self, *, streams: bool, continues: bool = False) -> Request:
        """Read the options that every chat has, which win over the API's own."""
        body, request = self._body, self.request
        request.read_bos(default=False)
        self._read_thinking()
        self._read_variables()
        if body.take("parallel_tool_calls", bool) is False:
            request.set("single_call", True, "parallel_tool_calls")
        if asked := [turn for turn in self.turns if turn.role is Role.USER]:
            asked[-1].content[:0] = images_of(body)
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

    def _read_thinking(self) -> None:
        """Read every API's settings. A switch wins over an effort."""
        body = self._body
        if isinstance(body.peek("thinking"), bool):
            body.rename("think", "thinking")
        reasoning, thinking = body.object("reasoning"), body.object("thinking")
        self.read_effort(reasoning, "effort")
        self.read_effort(body, "reasoning_effort")
        if isinstance(body.peek("think"), str):
            self.read_effort(body, "think")
        if kind := thinking.word("type", "enabled", "adaptive", "disabled", default=""):
            self._set_variable(THINKING_SWITCH, kind != "disabled", thinking.path)
        for fields, name in ((reasoning, "enabled"), (body, "think"), (body, THINKING_SWITCH)):
            if (enabled := fields.take(name, bool)) is not None:
                self._set_variable(THINKING_SWITCH, enabled, fields.path_of(name))
        own = "thinking_token_budget"
        for fields, name in ((reasoning, "max_tokens"), (thinking, "budget_tokens"), (body, own)):
            fields.discard(name, -1)  # This stands for no limit.
            budget = fields.take(name, Int32)
            self.request.set("stopping.max_reasoning_tokens", budget, fields.path_of(name))
        hides = (
            body.take("include_reasoning", bool) is False,
            reasoning.take("exclude", bool),
            thinking.take("display", str) == "omitted",
        )
        self.shows_reasoning = not any(hides)

    def _read_variables(self) -> None:
        given = self._body.object("chat_template_kwargs")
        for name in sorted(self.request.model.template_variables.intersection(given.names())):
            self._set_variable(name, given.take(name, Any), given.path)

    def _set_variable(self, name: str, value: object, source: str) -> None:
        """Clients send these to any model. One that the template never reads changes nothing."""
        if name in self.request.model.template_variables:
            self._variables[name] = value
            self._sources["chat.template_args_json"] = source
            self._sources.setdefault("stopping.max_reasoning_tokens", source)
