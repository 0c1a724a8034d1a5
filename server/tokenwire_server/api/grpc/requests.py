"""Turn protobuf into the service's requests, and refuse any part that this server does not know.

An old replica that ignored a newer client's field would give a wrong answer in silence.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_server.core import limits, types
from tokenwire_server.core.errors import CallError, Reason, StartupError
from tokenwire_server.preprocess.validation import check_totals

# Every other message or enum of a request has a counterpart of the same name.
_RENAMED = {
    **dict.fromkeys(("GenerateRequest", "TokenizeRequest", "GetModelRequest"), "Request"),
    **{name: f"{name}Options" for name in ("Sampling", "Stopping", "Output")},
    "Constraint": "ConstraintSpec",
}
_OUTLINE_ABOVE_BYTES = 2**20
_CHAT_TAG = pb.GenerateRequest(chat={}).SerializeToString()[:1]
_SECTION_OF = {
    name: section.name
    for section in pb.Defaults.DESCRIPTOR.fields
    for name in (section.message_type.fields_by_name if section.message_type else ())
}


def decode(kind: type[Message], payload: bytes) -> Any:
    try:
        if len(payload) > _OUTLINE_ABOVE_BYTES and "chat" in kind.DESCRIPTOR.fields_by_name:
            _check_lengths(_outline(kind.DESCRIPTOR.full_name).FromString(payload).chat)
        return _convert(kind.FromString(payload), "")
    except DecodeError as error:
        message = f"not a valid {kind.DESCRIPTOR.name}; is each string valid UTF-8?"
        raise CallError(Reason.MALFORMED_REQUEST, message) from error


def holds_chat(payload: bytes) -> bool:
    """Tell this of an undecoded `GenerateRequest`. Encoders write its input first, by number."""
    return payload.startswith(_CHAT_TAG)


def operator_defaults(values: Mapping[str, Any], stops: tuple[str, ...]) -> types.Defaults:
    """Read `--default`, whose values are the proto's fields in its JSON form, and `--stop`."""
    message = pb.Defaults(added_stop_sequences=stops)
    for key, value in values.items():
        name = key.rpartition(".")[2]
        section = _SECTION_OF.get(name)
        if not section or key not in (name, f"{section}.{name}"):
            raise StartupError(f"--default {key}: no such field; use {', '.join(_SECTION_OF)}")
        try:
            json_format.ParseDict({section: {name: value}}, message)
        except json_format.ParseError as error:
            cause = str(error.__cause__ or error).rstrip(".")
            raise StartupError(f"--default {key}: {cause}") from error
    defaults: types.Defaults = _convert(message, "")
    return defaults


def _convert(message: Message, path: str) -> Any:
    kind, values = message.DESCRIPTOR.name, {}
    if len(unknown := UnknownFieldSet(message)):
        number = unknown[0].field_number
        raise _unknown(f"{path}{number}", f"field {number} of {kind}")
    # These limits come before the walk, which a million empty messages would otherwise hold up.
    if isinstance(message, pb.Chat):
        _check_lengths(message)
        check_totals(message.messages)
    for field, value in message.ListFields():
        name = path + field.name
        if enum := field.enum_type:
            if value not in enum.values_by_number:
                raise _unknown(name, f"value {value} of {enum.name}")
            value = getattr(types, enum.name)(value)
        elif isinstance(value, Message):
            value = _convert(value, f"{name}.")
        elif isinstance(value, Mapping):
            value = dict(value)
        elif field.message_type:
            value = tuple(_convert(item, f"{name}[{index}].") for index, item in enumerate(value))
        elif not isinstance(value, int | float | str | bytes):
            # A comprehension lets go of the GIL on its way through millions of ids.
            value = tuple([item for item in value])  # noqa: C416
        values[field.name] = value
    return getattr(types, _RENAMED.get(kind, kind))(**values)


def _check_lengths(chat: Any) -> None:
    limits.check_size("chat.messages", chat.messages, limits.MESSAGES)
    limits.check_size("chat.tools", chat.tools, limits.TOOLS)


@cache
def _outline(name: str) -> Any:
    """Return a request's type, but with a chat's messages and tools left as bytes.

    Parsing millions of empty messages would take 500 MB, and hold the GIL for a second.
    """
    pool = descriptor_pool.DescriptorPool()
    for dependency in pb.DESCRIPTOR.dependencies:
        pool.AddSerializedFile(dependency.serialized_pb)
    file = descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    for field in next(each for each in file.message_type if each.name == "Chat").field:
        if field.name in ("messages", "tools"):
            field.type = field.TYPE_BYTES
            field.ClearField("type_name")
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def _unknown(field: str, what: str) -> CallError:
    message = f"this server does not know {what}; upgrade it, or leave that out"
    return CallError(Reason.UNKNOWN_FIELD, message, field=field)
