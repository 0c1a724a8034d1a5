"""Put a chat in the shape that templates expect, and render it with the model's formats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from tokenwire_backends import Tokenizer
from tokenwire_server.core.errors import CallError, invalid
from tokenwire_server.core.types import Chat, Message, Tool, ToolCall, ToolMode
from tokenwire_server.formats.base import TRIAL_MESSAGES, TRIAL_TOOLS, Entry, Format, TemplateProbe
from tokenwire_server.formats.registry import REASONING_FORMATS, TOOL_FORMATS, choose_format
from tokenwire_server.preprocess.json_fields import parse_object
from tokenwire_server.preprocess.template import ChatTemplate

# Templates do not agree on a name.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_OUR_VARIABLES = {"messages", "tools", "add_generation_prompt", "strftime_now"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    messages: Sequence[Entry]
    now: datetime  # The template's clock shows this.
    tools: Sequence[Entry] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @classmethod
    def of(cls, chat: Chat, now: datetime) -> Self:
        called: dict[str, str] = {}
        messages = [_message(f"chat.messages[{i}]", m, called) for i, m in enumerate(chat.messages)]
        tools = [_tool(f"chat.tools[{i}].parameters_json", t) for i, t in enumerate(chat.tools)]
        opens_turn = chat.add_generation_prompt is not False and not chat.continue_final_message
        return cls(
            messages=messages,
            now=now,
            tools=[] if chat.tool_choice.mode is ToolMode.NONE else tools,
            variables=parse_object("chat.template_args_json", chat.template_args_json or "{}"),
            add_generation_prompt=opens_turn,
            continue_final_message=chat.continue_final_message,
        )


def _message(field: str, message: Message, called: dict[str, str]) -> Entry:
    """`called` holds the tool of each call so far, by id."""
    calls = [_call(f"{field}.tool_calls[{i}]", call) for i, call in enumerate(message.tool_calls)]
    called |= {call.id: call.name for call in message.tool_calls if call.id}
    optional = {
        "name": message.name or called.get(message.tool_call_id),
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        **dict.fromkeys(_REASONING_KEYS, message.reasoning),
    }
    # Templates test whether a key is defined, so what is unset must be absent.
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role.name.lower(), "content": message.content} | present


def _call(field: str, call: ToolCall) -> Entry:
    arguments = parse_object(f"{field}.arguments", call.arguments or "{}")
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _tool(field: str, tool: Tool) -> Entry:
    schema = parse_object(field, tool.parameters_json or "{}") or {
        "type": "object",
        "properties": {},
    }
    if schema.get("type", "object") != "object":
        raise invalid(field, "must describe an object")
    function = {"name": tool.name, "description": tool.description, "parameters": schema}
    return {"type": "function", "function": function}


class ChatFormat:
    def __init__(
        self,
        template: ChatTemplate,
        tool_template: ChatTemplate | None,
        named_tokens: Mapping[str, str],
        tool_format: str,
        reasoning_format: str,
    ) -> None:
        """Each format is a name, "auto" or "none"."""
        self._template, self._tool_template = template, tool_template or template
        self._named_tokens = named_tokens
        probe = TemplateProbe(template.source, template.hash, self._render_trial())
        tool_format = choose_format(TOOL_FORMATS, tool_format, probe)
        reasoning_format = choose_format(REASONING_FORMATS, reasoning_format, probe)
        self.tools: Format | None = TOOL_FORMATS.get(tool_format)
        self.tool_format = tool_format if self.tools else ""
        self.reasoning_format = reasoning_format if reasoning_format in REASONING_FORMATS else ""
        # An answer is parsed in this order.
        self.formats = [f for f in (REASONING_FORMATS.get(reasoning_format), self.tools) if f]
        # This is all that decides how a conversation is written and how its answer is read.
        self.identity = (template.hash, self._tool_template.hash, tool_format, reasoning_format)

    def render(self, chat: Conversation) -> str:
        messages = chat.messages
        uses_tools = chat.tools or any("tool_calls" in message for message in messages)
        template = self._tool_template if uses_tools else self._template
        known = template.variables - _OUR_VARIABLES - self._named_tokens.keys()
        if unknown := chat.variables.keys() - known:
            takes = ", ".join(sorted(known)) or "none"
            message = f"the chat template takes no variable {min(unknown)!r}; it takes {takes}"
            raise invalid("chat.template_args_json", message)
        if self.tools and "tools" not in template.variables:
            messages = self.tools.render(messages, chat.tools)
        return self._render(template, messages, chat)

    def marker_ids(self, tokenizer: Tokenizer) -> dict[str, int]:
        """Return the id of each marker that is one token."""
        pieces = tokenizer.vocabulary.pieces
        # This takes the last token, since a SentencePiece tokenizer may put a space before it.
        last = {m: tokenizer.encode(m)[-1] for each in self.formats for m in each.markers}
        return {m: i for m, i in last.items() if i < len(pieces) and pieces[i] == m.encode()}

    def _render(self, template: ChatTemplate, messages: Sequence[Entry], chat: Conversation) -> str:
        ours = {"tools": chat.tools or None, "strftime_now": chat.now.strftime}
        return template.render(
            messages,
            {**chat.variables, **self._named_tokens, **ours},
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
        )

    def _render_trial(self) -> str | None:
        if "tools" not in self._tool_template.variables:
            return None
        chat = Conversation(messages=TRIAL_MESSAGES, tools=TRIAL_TOOLS, now=datetime.now())
        try:
            return self._render(self._tool_template, chat.messages, chat)
        except CallError:
            return ""
