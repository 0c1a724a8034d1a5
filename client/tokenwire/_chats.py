"""Convert plain Python values to the messages of a chat. OpenAI's shapes are accepted too."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, Protocol, TypeAlias, TypedDict

from tokenwire.v1 import generation_pb2 as pb


class _PydanticModel(Protocol):
    def model_json_schema(self) -> dict[str, Any]: ...


Schema: TypeAlias = Mapping[str, Any] | str | _PydanticModel


class Message(TypedDict):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: NotRequired[str]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[Sequence[Mapping[str, Any] | pb.ToolCall]]
    tool_call_id: NotRequired[str]


class Tool(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[Schema]


def json_text(value: Any) -> str:
    """Return JSON text. A string is JSON already, and a Pydantic model stands for its schema."""
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=dict)


def to_message(message: object) -> pb.Message:
    fields = _fields(message, "role and content")
    fields["role"] = enum_value(pb.Role, "ROLE_", fields.get("role"))
    if not isinstance(fields.get("content") or "", str):
        raise TypeError(f"content must be a string, not {type(fields['content']).__name__}")
    fields["tool_calls"] = [_to_call(call) for call in fields.get("tool_calls") or ()]
    return pb.Message(**fields)


def to_tool(tool: object) -> pb.Tool:
    fields = _fields(tool, "name and parameters")
    if fields.pop("strict", False):
        raise ValueError(
            'strict is not offered; tool_choice "required" or a name enforces a schema'
        )
    schema = fields.pop("parameters", None)
    return pb.Tool(**fields, parameters_json=None if schema is None else json_text(schema))


def to_tool_choice(choice: object) -> pb.ToolChoice:
    if choice in ("auto", "none", "required"):
        return pb.ToolChoice(mode=f"TOOL_MODE_{choice}".upper())
    return pb.ToolChoice(**{"name": choice} if isinstance(choice, str) else _fields(choice, "name"))


def enum_value(enum: Any, prefix: str, word: object) -> int:
    values = {name.removeprefix(prefix).lower(): number for name, number in enum.items() if number}
    if not isinstance(word, str) or word not in values:
        raise ValueError(f"{word!r} is not one of {', '.join(values)}")
    return int(values[word])


def _to_call(call: object) -> pb.ToolCall:
    if isinstance(call, pb.ToolCall):
        return call
    fields = _fields(call, "name and arguments")
    fields["arguments"] = json_text(fields.get("arguments") or {})
    return pb.ToolCall(**fields)


def _fields(value: object, expected: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"expected a dict with {expected}, not {type(value).__name__}")
    if "function" not in value:
        return dict(value)
    outer = {key: item for key, item in value.items() if key not in ("type", "function")}
    return outer | _fields(value["function"], expected)
