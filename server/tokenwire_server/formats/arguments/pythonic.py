"""Arguments as the keywords of a Python call, as LFM2 and Llama 4 write them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenwire_server.formats.arguments.base import Arguments, dumps
from tokenwire_server.formats.arguments.literals import PYTHON
from tokenwire_server.formats.arguments.shapes import MemberTypes, Shape
from tokenwire_server.formats.arguments.values import members, python_constants
from tokenwire_server.formats.lark import Lark
from tokenwire_server.formats.reader import Emit, Reader, Reading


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

    def read(self, reader: Reader, types: MemberTypes, emit: Emit) -> Reading[None]:
        yield from reader.expect("(")
        yield from PYTHON.read_members(reader, emit, "=", ")")

    def rule(self, lark: Lark, shape: Shape) -> str:
        def value(shape: Shape) -> str:
            constants = [word for each in shape.alternatives for word in python_constants(each)]
            return lark.one_of([lark.json(shape.standalone), *constants])

        objects = (each for each in shape.alternatives if each.type == "object")
        return f'"(" {lark.one_of(members(lark, each, "=", ", ", value) for each in objects)} ")"'
