"""Arguments as the keywords of a Python call, as LFM2 and Llama 4 write them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenwire_server.formats.arguments.base import Arguments, dumps, objects
from tokenwire_server.formats.arguments.literals import PYTHON_READER
from tokenwire_server.formats.lark import Lark
from tokenwire_server.formats.reader import Emit, Reader, Reading
from tokenwire_server.formats.values.rules import PYTHON, ValueRules
from tokenwire_server.schemas.graph import Union
from tokenwire_server.schemas.outline import Outline


@dataclass(frozen=True)
class PythonArguments(Arguments):
    """Strings and nested values are written as JSON, as in these models' templates."""

    @property
    def literals(self) -> tuple[str, ...]:
        return ()

    def write(self, arguments: Mapping[str, Any]) -> str:
        def written(value: object) -> str:
            return repr(value) if isinstance(value, bool | None) else dumps(value)

        return f"({', '.join(f'{key}={written(value)}' for key, value in arguments.items())})"

    def read(self, reader: Reader, outline: Outline, emit: Emit) -> Reading[None]:
        yield from reader.expect("(")
        yield from PYTHON_READER.read_members(reader, emit, "=", ")")

    def rule(self, lark: Lark, arguments: Union) -> str:
        values = ValueRules(lark, PYTHON)
        return lark.one_of(values.bare_object(each, "()", "=") for each in objects(arguments))
