"""Arguments as Gemma 4 writes them: keys have no quotes, and a token delimits each string."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenwire_server.formats.arguments.base import Arguments, dumps
from tokenwire_server.formats.arguments.literals import LiteralReader
from tokenwire_server.formats.lark import Lark
from tokenwire_server.formats.reader import Emit, Reader, Reading
from tokenwire_server.formats.values.rules import Notation, ValueRules
from tokenwire_server.schemas.graph import Union
from tokenwire_server.schemas.outline import Outline

_QUOTE = '<|"|>'
_NOTATION = Notation((_QUOTE,), escapes=False, sorts_keys=True)


@dataclass(frozen=True)
class GemmaArguments(Arguments):
    @property
    def literals(self) -> tuple[str, ...]:
        return (_QUOTE,)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return _written(arguments)

    def read(self, reader: Reader, outline: Outline, emit: Emit) -> Reading[None]:
        yield from reader.expect("{")
        yield from LiteralReader(_NOTATION).read_members(reader, emit, ":", "}")

    def rule(self, lark: Lark, arguments: Union) -> str:
        return ValueRules(lark, _NOTATION).of(arguments)


def _written(value: Any) -> str:
    if isinstance(value, str):
        return f"{_QUOTE}{value}{_QUOTE}"
    if isinstance(value, Mapping):
        keys = sorted(value, key=str.lower)
        return f"{{{','.join(f'{key}:{_written(value[key])}' for key in keys)}}}"
    return f"[{','.join(map(_written, value))}]" if isinstance(value, list) else dumps(value)
