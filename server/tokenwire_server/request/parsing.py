"""Parse a request, and refuse any part of it that this server does not understand."""

from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from tokenwire_server.errors import CallError, Reason
from tokenwire_server.request import limits

RequestT = TypeVar("RequestT", bound=Message)


def parse(kind: type[RequestT], payload: bytes) -> RequestT:
    try:
        request = kind.FromString(payload)
    except DecodeError as error:
        message = f"not a valid {kind.DESCRIPTOR.name}; is each string valid UTF-8?"
        raise CallError(Reason.MALFORMED_REQUEST, message) from error
    _refuse_unknown(request, "")
    return request


def _refuse_unknown(message: Message, path: str) -> None:
    """An old replica that ignored a newer client's field would give a wrong answer in silence."""
    unknown_fields = UnknownFieldSet(message)
    if len(unknown_fields):
        number = unknown_fields[0].field_number
        raise _unknown(f"{path}{number}", f"field {number} of {message.DESCRIPTOR.name}")
    for field, value in message.ListFields():
        name = path + field.name
        if field.enum_type and value not in field.enum_type.values_by_number:
            raise _unknown(name, f"value {value} of {field.enum_type.name}")
        if isinstance(value, Message):
            _refuse_unknown(value, f"{name}.")
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            # Checked before the walk, which a million empty messages would otherwise hold up.
            limits.check_size(name, value, limits.MESSAGES)
            for index, item in enumerate(value):
                _refuse_unknown(item, f"{name}[{index}].")


def _unknown(field: str, what: str) -> CallError:
    message = f"this server does not know {what}; upgrade it, or leave that out"
    return CallError(Reason.UNKNOWN_FIELD, message, field=field)
