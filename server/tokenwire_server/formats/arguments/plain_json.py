"""Arguments as a JSON object. They are passed on as written, since parsing would round numbers."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from tokenwire_server.formats.arguments.base import Arguments, dumps
from tokenwire_server.formats.lark import Lark
from tokenwire_server.formats.reader import Emit, Malformed, Reader, Reading, ignore
from tokenwire_server.formats.values.rules import JSON, ValueRules
from tokenwire_server.schemas.graph import Union
from tokenwire_server.schemas.outline import Outline

_OUTSIDE_STRING = re.compile(r'[^"{}\[\]<]*')
_INSIDE_STRING = re.compile(r'(?:[^"\\\n]|\\[^\n])*')
_SEPARATOR = re.compile(r"[\s,:]*")


@dataclass(frozen=True)
class JsonArguments(Arguments):
    @property
    def literals(self) -> tuple[str, ...]:
        return ()

    def write(self, arguments: Mapping[str, Any]) -> str:
        return dumps(arguments)

    def read(self, reader: Reader, outline: Outline, emit: Emit) -> Reading[None]:
        yield from reader.skip_space()
        if (yield from reader.peek()) != "{":
            raise Malformed
        start = reader.position
        yield from read_brackets(reader, emit)
        check(reader.text[start : reader.position])

    def rule(self, lark: Lark, arguments: Union) -> str:
        return ValueRules(lark, JSON).of(arguments)


def read_brackets(reader: Reader, emit: Emit = ignore, depth: int = 0) -> Reading[None]:
    """Read JSON until it has closed all its brackets, of which `depth` are open already."""
    in_string = False
    while True:
        start = reader.position
        plain = (_INSIDE_STRING if in_string else _OUTSIDE_STRING).match(reader.text, start)
        assert plain
        reader.position = plain.end()
        ahead = reader.text[plain.end() : plain.end() + 2]
        if ahead in ("", "\\"):
            emit(plain[0])
            if not (yield from reader.wait()):
                raise Malformed
            continue
        # After a tag outside a string, or a new line inside one, the JSON will never close.
        if ahead[0] in "<\n\\":
            raise Malformed
        reader.position += 1
        emit(plain[0] + ahead[0])
        in_string ^= ahead[0] == '"'
        depth += (ahead[0] in "{[") - (ahead[0] in "}]")
        if not depth:
            return


def check(text: str) -> None:
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise Malformed from error


def members(text: str) -> dict[str, str]:
    """Return the source of each value of a JSON object."""
    check(text)
    parts = _parts(text)
    return {json.loads(key): value for key, value in zip(parts, parts, strict=True)}


def _parts(text: str) -> Iterator[str]:
    end = 1
    while (gap := _SEPARATOR.match(text, end)) and gap.end() < len(text) - 1:
        end = _DECODER.raw_decode(text, gap.end())[1]
        yield text[gap.end() : end]


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse, parse_int=str, parse_float=str)
