"""How a model's conversations are written: its templates, its tool calls and its thinking."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from tokenwire_server.errors import CallError, invalid
from tokenwire_server.prompt.template import ChatTemplate, Message
from tokenwire_server.prompt.tool_prompt import spell_out_tools
from tokenwire_server.stream.formats import REASONING_FORMATS, TOOL_FORMATS, ToolFormat
from tokenwire_server.stream.tool_calls import ToolCall, ToolCallParser

_OUR_VARIABLES = {"messages", "tools", "add_generation_prompt", "strftime_now"}
_SMOLLM2_SIGNATURE = "assistant named SmolLM"

_TRIAL_NAME, _TRIAL_ID, _TRIAL_ARGUMENTS = "look_up", "a1b2c3d4e", {"word": "quince"}
_TRIAL_TOOL = {
    "name": _TRIAL_NAME,
    "description": "Finds a word.",
    "parameters": {
        "type": "object",
        "properties": {"word": {"type": "string", "description": "The word."}},
        "required": ["word"],
    },
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    """Messages and tools are in the shape that transformers gives to templates."""

    messages: Sequence[Message]
    now: datetime  # What the template's clock shows.
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    allow_special_tokens: bool = False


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
        if tool_format == "auto":
            tool_format = self._detect_tool_format()
        if reasoning_format == "auto":
            found = (n for n, f in REASONING_FORMATS.items() if f.closer in template.source)
            opened = (n for n, f in REASONING_FORMATS.items() if f.opener in template.source)
            reasoning_format = next(found, None) or next(opened, "none")
        self.tools = TOOL_FORMATS.get(tool_format)
        self.reasoning = REASONING_FORMATS.get(reasoning_format)
        self.tool_format = tool_format if self.tools else ""
        self.reasoning_format = reasoning_format if self.reasoning else ""
        # All that decides how a conversation is written and how its answer is read.
        self.identity = (template.hash, self._tool_template.hash, tool_format, reasoning_format)

    def render(self, chat: Conversation) -> str:
        messages = chat.messages
        uses_tools = chat.tools or any("tool_calls" in message for message in messages)
        template = self._tool_template if uses_tools else self._template
        self._check_variables(chat.variables, template)
        if self.tools and "tools" not in template.variables:
            messages = spell_out_tools(messages, chat.tools, self.tools)
        return self._render(template, messages, chat)

    def _render(
        self, template: ChatTemplate, messages: Sequence[Message], chat: Conversation
    ) -> str:
        ours = {"tools": chat.tools or None, "strftime_now": chat.now.strftime}
        return template.render(
            messages,
            {**chat.variables, **self._named_tokens, **ours},
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
        )

    def _check_variables(self, given: Mapping[str, Any], template: ChatTemplate) -> None:
        if not given:
            return
        known = template.variables - _OUR_VARIABLES - self._named_tokens.keys()
        for name in given.keys() - known:
            takes = ", ".join(sorted(known)) or "none"
            message = f"the chat template takes no variable {name!r}; it takes {takes}"
            raise invalid("chat.template_args_json", message)

    def _detect_tool_format(self) -> str:
        """Have the template write a call, and see which parser gets it back."""
        if "tools" not in self._tool_template.variables:
            source = self._template.source
            return "smollm2" if _SMOLLM2_SIGNATURE in source and "tool" not in source else "none"
        function = {"name": _TRIAL_NAME, "arguments": _TRIAL_ARGUMENTS}
        call = {"id": _TRIAL_ID, "type": "function", "function": function}
        messages: list[Message] = [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "A fruit.", "tool_call_id": _TRIAL_ID, "name": _TRIAL_NAME},
        ]
        tools = [{"type": "function", "function": _TRIAL_TOOL}]
        chat = Conversation(messages=messages, tools=tools, now=datetime.now())
        try:
            written = self._render(self._tool_template, messages, chat)
        except CallError:
            return "none"
        return next((name for name, f in TOOL_FORMATS.items() if _reads_back(f, written)), "none")


def _reads_back(syntax: ToolFormat, written: str) -> bool:
    mark = syntax.head.partition("NAME")[0] + _TRIAL_NAME + '", "parameters"'
    start = written.rfind(mark if syntax.bare else syntax.opener)
    pieces = ToolCallParser(syntax, {_TRIAL_NAME}, "").feed(written[start:], last=True)
    calls = [json.loads(piece.arguments) for piece in pieces if isinstance(piece, ToolCall)]
    is_list = written[start:].removeprefix(syntax.opener).lstrip().startswith("[")
    closes = syntax.closer in written[start:]
    return calls == [_TRIAL_ARGUMENTS] and is_list == syntax.listed and closes
