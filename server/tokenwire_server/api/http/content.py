"""Read a message's content, which is a string or a list of parts in the form of any of the APIs."""

import binascii
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import TypeAlias

from tokenwire.data_urls import decode_base64, decode_data_url
from tokenwire_server.api.http.fields import Fields
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, invalid

# An image is its bytes, and the path of the field that held them.
Item: TypeAlias = str | tuple[bytes, str]

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_IMAGE_PARTS = ("image_url", "input_image", "image")
_NEVER_FETCHED = "this server fetches no image; send its bytes in base64"


def text_of(fields: Fields, name: str) -> str:
    """Return a field that is a string, or a list of text parts to join as lines."""
    if not isinstance(fields.peek(name), list):
        return fields.take(name, str) or ""
    parts = fields.objects(name)
    return "\n".join(_text(part, part.take("type", str), "text") for part in parts)


def content_of(fields: Fields, name: str) -> list[Item]:
    """Return a field that may hold images too."""
    if not isinstance(fields.peek(name), list):
        return [fields.take(name, str) or ""]
    return _with_lines_joined(read_part(p, p.take("type", str)) for p in fields.objects(name))


def read_part(part: Fields, kind: str | None) -> Item:
    if kind not in _IMAGE_PARTS:
        return _text(part, kind, "text and images")
    if kind == "image":
        source = part.object("source")
        if source.need("type", str) != "base64":
            raise source.unsupported("type", _NEVER_FETCHED)
        source.take("media_type", str)  # The file's own header says what it is.
        holder, name, decode = source, "data", decode_base64
    else:
        part.refuse("file_id", _NEVER_FETCHED)
        is_nested = isinstance(part.peek("image_url"), dict)
        holder, name = (part.object("image_url"), "url") if is_nested else (part, "image_url")
        decode = decode_data_url
    return _image(decode, holder.need(name, str), holder.path_of(name))


def images_of(fields: Fields) -> list[Item]:
    """Return Ollama's `images`, each of which is in base64."""
    images, path = fields.take("images", list[str]) or [], fields.path_of("images")
    limits.check_size(path, images, limits.IMAGES, "images")
    return [_image(decode_base64, text, f"{path}[{index}]") for index, text in enumerate(images)]


def _image(decode: Callable[[str], bytes], text: str, path: str) -> Item:
    try:
        return decode(text), path
    except binascii.Error as error:
        raise invalid(path, f"is not valid base64 ({error})") from None
    except ValueError as error:
        raise CallError(Reason.UNSUPPORTED, str(error), field=path) from None


def _text(part: Fields, kind: str | None, taken: str) -> str:
    if kind == "refusal":
        return part.need("refusal", str)
    if kind is not None and kind not in _TEXT_PARTS:
        raise part.unsupported("type", f"is {kind!r}, but this field takes only {taken}")
    return part.need("text", str)


def _with_lines_joined(items: Iterable[Item]) -> list[Item]:
    runs = groupby(items, lambda item: isinstance(item, str))
    return [
        each for is_text, run in runs for each in (["\n".join(map(str, run))] if is_text else run)
    ]
