"""Check a chat, and put it in the shape that templates expect."""

import re
from datetime import datetime
from typing import Any

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_server.errors import invalid
from tokenwire_server.prompt.chat_format import Conversation
from tokenwire_server.prompt.template import Message
from tokenwire_server.request import limits
from tokenwire_server.request.json_fields import parse_object

_ROLES = {
    pb.ROLE_SYSTEM: "system",
    pb.ROLE_USER: "user",
    pb.ROLE_ASSISTANT: "assistant",
    pb.ROLE_TOOL: "tool",
}
_ROLE_OF_FIELD = {"reasoning": "assistant", "tool_calls": "assistant", "tool_call_id": "tool"}
# Templates do not agree on a name.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")


def conversation(chat: pb.Chat, now: datetime) -> Conversation:
    if not chat.messages:
        raise invalid("chat.messages", "is empty; send at least one message")
    if chat.add_generation_prompt and chat.continue_final_message:
        raise invalid("chat.add_generation_prompt", "cannot be true with continue_final_message")
    called: dict[str, str] = {}
    messages = [_message(f"chat.messages[{i}]", m, called) for i, m in enumerate(chat.messages)]
    tools = _tools(chat)
    arguments = chat.template_args_json
    opens_turn = chat.add_generation_prompt or not chat.HasField("add_generation_prompt")
    return Conversation(
        messages=messages,
        now=now,
        tools=[] if chat.tool_choice.mode == pb.TOOL_MODE_NONE else tools,
        variables=parse_object("chat.template_args_json", arguments) if arguments else {},
        add_generation_prompt=opens_turn and not chat.continue_final_message,
        continue_final_message=chat.continue_final_message,
        allow_special_tokens=chat.allow_special_tokens,
    )


def parameters(chat: pb.Chat, index: int) -> dict[str, Any]:
    """The schema of a tool's arguments."""
    field, source = f"chat.tools[{index}].parameters_json", chat.tools[index].parameters_json
    schema = parse_object(field, source) if source else {}
    if schema.get("type", "object") != "object":
        raise invalid(field, "must describe an object")
    return schema or {"type": "object", "properties": {}}


def _message(field: str, message: pb.Message, called: dict[str, str]) -> Message:
    """`called` holds the tool of each call so far, by id."""
    if not (role := _ROLES.get(message.role)):
        raise invalid(f"{field}.role", "is not set")
    for name, owner in _ROLE_OF_FIELD.items():
        if getattr(message, name) and role != owner:
            raise invalid(f"{field}.{name}", f"is only for ROLE_{owner.upper()}")
    calls = [_call(f"{field}.tool_calls[{i}]", call) for i, call in enumerate(message.tool_calls)]
    called |= {call.id: call.name for call in message.tool_calls if call.id}
    optional = {
        "name": message.name or called.get(message.tool_call_id),
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        **dict.fromkeys(_REASONING_KEYS, message.reasoning),
    }
    # Templates test whether a key is defined, so what is unset must be absent.
    return {"role": role, "content": message.content} | {k: v for k, v in optional.items() if v}


def _call(field: str, call: pb.ToolCall) -> dict[str, Any]:
    _check_name(f"{field}.name", call.name)
    arguments = parse_object(f"{field}.arguments", call.arguments or "{}")
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _tools(chat: pb.Chat) -> list[dict[str, Any]]:
    limits.check_size("chat.tools", chat.tools, limits.TOOLS)
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(chat.tools):
        _check_name(f"chat.tools[{index}].name", tool.name)
        if tool.name in functions:
            raise invalid(f"chat.tools[{index}].name", "is also that of an earlier tool")
        schema = parameters(chat, index)
        functions[tool.name] = {
            "name": tool.name,
            "description": tool.description,
            "parameters": schema,
        }
    choice = chat.tool_choice
    if choice.HasField("name") and choice.name not in functions:
        raise invalid("chat.tool_choice.name", f"{choice.name!r} is not one of the chat's tools")
    if choice.mode == pb.TOOL_MODE_REQUIRED and not functions:
        raise invalid("chat.tool_choice.mode", "requires a call, but the chat has no tools")
    return [{"type": "function", "function": function} for function in functions.values()]


def _check_name(field: str, name: str) -> None:
    if not _TOOL_NAME.fullmatch(name):
        raise invalid(field, 'must be 1 to 128 letters, digits, "_", "-" or "."')
