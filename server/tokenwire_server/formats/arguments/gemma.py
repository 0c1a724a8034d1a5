"""Arguments as Gemma 4 writes them: keys have no quotes, and a token delimits each string."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenwire_server.formats.arguments.base import Arguments, dumps
from tokenwire_server.formats.arguments.literals import Notation
from tokenwire_server.formats.arguments.shapes import NESTED, MemberTypes, Shape
from tokenwire_server.formats.arguments.values import members, raw_string
from tokenwire_server.formats.lark import Lark
from tokenwire_server.formats.reader import Emit, Reader, Reading

_QUOTE = '<|"|>'
_NOTATION = Notation((_QUOTE,), escapes=False)


@dataclass(frozen=True)
class GemmaArguments(Arguments):
    @property
    def literals(self) -> tuple[str, ...]:
        return (_QUOTE,)

    def write(self, arguments: Mapping[str, Any]) -> str:
        return _written(arguments)

    def read(self, reader: Reader, types: MemberTypes, emit: Emit) -> Reading[None]:
        yield from reader.expect("{")
        yield from _NOTATION.read_members(reader, emit, ":", "}")

    def rule(self, lark: Lark, shape: Shape) -> str:
        values = _Values(lark)
        objects = (each for each in shape.alternatives if each.type == "object")
        return values.completed(lark.one_of(map(values.of_one_type, objects)))


def _written(value: Any) -> str:
    if isinstance(value, str):
        return f"{_QUOTE}{value}{_QUOTE}"
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{_written(value[key])}' for key in sorted(value))}}}"
    return f"[{','.join(map(_written, value))}]" if isinstance(value, list) else dumps(value)


class _Values:
    """The rules for a schema's values. A worklist makes them, since `$ref`s may go on for long."""

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._rules: dict[str, str] = {}
        self._undefined: list[tuple[str, Shape]] = []

    def completed(self, expression: str) -> str:
        while self._undefined:
            name, shape = self._undefined.pop()
            self._lark.define(name, " | ".join(map(self.of_one_type, shape.alternatives)))
        return expression

    def of_one_type(self, shape: Shape) -> str:
        lark = self._lark
        if shape.type == "string":
            return f"{lark.literal(_QUOTE)} {raw_string(lark, shape, _QUOTE)}"
        if shape.type not in NESTED:
            return lark.json(shape.standalone)
        if shape.constants:
            return lark.one_of(lark.literal(_written(each)) for each in shape.constants)
        if shape.type == "object":
            return f'"{{" {members(lark, shape, ":", ",", self._of, sort=True)} "}}"'
        return f'"[" {self._items(shape)} "]"'

    def _of(self, shape: Shape) -> str:
        if (key := dumps(shape.node)) not in self._rules:
            self._rules[key] = self._lark.reserve()
            self._undefined.append((self._rules[key], shape))
        return self._rules[key]

    def _items(self, shape: Shape) -> str:
        first, others, least, most = shape.items
        # An array with items of their own kinds gets those, and only as many more as it needs.
        if first or not others or most == 0:
            needed = [others] * (least - len(first)) if others else []
            return ' "," '.join(map(self._of, [*first[:most], *needed]))
        item, bounds = self._of(others), f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        more = "" if most == 1 else f'("," {item}){{{bounds}}}'
        return f"({item} {more}){'' if least else '?'}"
