"""Convert plain Python values to the messages of a chat. OpenAI's shapes are accepted too."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, Protocol, TypeAlias, TypedDict

from tokenwire.data_urls import decode_base64, decode_data_url
from tokenwire.v1 import generation_pb2 as pb


class _PydanticModel(Protocol):
    def model_json_schema(self) -> dict[str, Any]: ...


Schema: TypeAlias = Mapping[str, Any] | str | _PydanticModel


# These repeat or describe a message's content, and tell a model nothing.
_DERIVED_KEYS = ("annotations", "parsed", "provider_specific_fields")


class Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Sequence[str | bytes | Mapping[str, Any]]  # Bytes are an image's file.
    name: NotRequired[str]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[Sequence[Mapping[str, Any] | pb.ToolCall]]
    tool_call_id: NotRequired[str]


class Tool(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[Schema]
    strict: NotRequired[bool]


def json_text(value: Any) -> str:
    """Return JSON text. A string is JSON already, and a Pydantic model stands for its schema."""
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=dict)


def to_message(message: object) -> pb.Message:
    fields = _fields(message, "role and content")
    fields["role"] = enum_value(pb.Role, "ROLE_", fields.get("role"))
    for key in _DERIVED_KEYS:
        fields.pop(key, None)
    items = _items(fields.pop("content", ""))
    if refusal := fields.pop("refusal", ""):
        items = [*filter(None, items), refusal]
    texts = [item for item in items if isinstance(item, str)]
    if len(texts) == len(items):
        fields["content"] = "\n".join(texts)
    else:
        fields["parts"] = [
            pb.Part(text=item) if isinstance(item, str) else pb.Part(image=pb.Image(data=item))
            for item in items
        ]
    if thought := fields.pop("reasoning_content", ""):
        if fields.get("reasoning") not in (None, "", thought):
            raise ValueError("reasoning and reasoning_content differ; give one of them")
        fields["reasoning"] = thought
    calls = [*fields.get("tool_calls", ()), *filter(None, [fields.pop("function_call", None)])]
    fields["tool_calls"] = list(map(_to_call, calls))
    return pb.Message(**fields)


def to_tool(tool: object) -> pb.Tool:
    fields = _fields(tool, "name and parameters")
    if fields.pop("type", "function") != "function":
        raise ValueError("a tool's type must be function")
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


def _items(content: object) -> list[str | bytes]:
    """Return each text, and the bytes of each image."""
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list | tuple):
        kind = type(content).__name__
        raise TypeError(f"content must be a string or a list of parts, not {kind}")
    return list(map(_item, content))


def _item(part: object) -> str | bytes:
    match part:
        case str() | bytes():
            return part
        case {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"image": bytes(data)}:
            return data
        case {"image_url": {"url": str(url)} | str(url)}:
            return decode_data_url(url)
        case {"source": {"type": "base64", "data": str(encoded)}, "type": "image"}:
            return decode_base64(encoded)
        case Mapping():
            taken = "only text, and images as bytes or a data URL, are taken"
            raise ValueError(f"content has a part of type {part.get('type')!r}; {taken}")
    raise TypeError(f"content must hold texts and images' bytes, not {type(part).__name__}")


def _to_call(call: object) -> pb.ToolCall:
    if isinstance(call, pb.ToolCall):
        return call
    fields = _fields(call, "name and arguments")
    fields.pop("parsed_arguments", None)
    fields["arguments"] = json_text(fields.get("arguments") or {})
    return pb.ToolCall(**fields)


def _fields(value: object, expected: str) -> dict[str, Any]:
    """Return the fields that are set, with those of a `function` among them."""
    if hasattr(value, "model_dump") and not isinstance(value, type):
        value = value.model_dump()
    if not isinstance(value, Mapping):
        raise TypeError(f"expected a dict with {expected}, not {type(value).__name__}")
    fields = {key: item for key, item in value.items() if item is not None}
    if "function" not in fields:
        return fields
    fields.pop("type", None)
    inner = _fields(fields.pop("function"), expected)
    return fields | inner
