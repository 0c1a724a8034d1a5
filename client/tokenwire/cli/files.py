"""The files that commands take. An error names the file and the line."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from tokenwire._chats import to_message
from tokenwire.cli.output import CommandError
from tokenwire.text_files import decode

_GAP = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


def read_schema(file: IO[bytes]) -> str:
    with _errors_of(file):
        text = decode(file.read())
        json.loads(text)
        return text


def read_lines(file: IO[bytes]) -> list[str]:
    """Read a text from each line. Blank lines count, so that results keep their line's number."""
    with _errors_of(file):
        if not (text := decode(file.read()).rstrip()):
            raise ValueError("it holds no text")
        return text.split("\n")


def read_messages(file: IO[bytes]) -> list[Any]:
    """Read a JSON list, an object that holds only `messages`, or one message after another."""
    with _errors_of(file):
        text = decode(file.read())
        values = list(_values(text, 0))
        match values:
            case [(start, list() as messages)]:
                values = list(_values(text, start + 1, len(messages)))
            case [(start, {"messages": list() as messages, **others})]:
                if others:
                    raise ValueError(
                        f"it may hold only messages, not {', '.join(map(str, others))}"
                    )
                values = list(_values(text, text.index("[", start) + 1, len(messages)))
        for start, message in values:
            try:
                to_message(message)
            except (TypeError, ValueError) as error:
                line = text.count("\n", 0, start) + 1
                raise ValueError(f"line {line}: {error}") from error
        if not values:
            raise ValueError("it holds no message")
        return [message for _, message in values]


def _values(text: str, place: int, items: int | None = None) -> Iterator[tuple[int, Any]]:
    """Yield the offset and the value of each JSON value from `place` on.

    Read `items` values of a valid list or, without `items`, all values to the end.
    """
    while items != 0 and (gap := _GAP.match(text, place)) and gap.end() < len(text):
        value, place = _DECODER.raw_decode(text, gap.end())
        yield gap.end(), value
        if items:
            items, place = items - 1, text.find(",", place) + 1


@contextmanager
def _errors_of(file: IO[bytes]) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise CommandError(f"{file.name}: {where}: not JSON ({error.msg})") from error
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{file.name}: {error}") from error
