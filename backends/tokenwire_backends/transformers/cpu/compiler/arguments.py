"""How a kernel gets its arguments: the host lays a record out as 64-bit words, which it reads.

A record is a `NamedTuple`. A field of any type but `int`, `float`, `Pointer`, `Rows` and `Table` is
a constant. A kernel is compiled for its constants and for the element types of its pointers.
"""

import struct
from array import array
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

from tokenwire_backends.transformers.cpu.compiler import tiles
from tokenwire_backends.transformers.cpu.compiler.tiles import Operand, Pointer, Rows, Value

_Record = TypeVar("_Record")
Array: TypeAlias = NDArray[Any]
# NumPy has no bfloat16, and no kernel reads unsigned integers, so those stand for it.
NUMPY_TYPES = {"bfloat16": "uint16"} | {name: name for name in ("float32", "float16")}
_ELEMENT_TYPES = {np.dtype(NUMPY_TYPES.get(name, name)): name for name in tiles.TYPES}
_TYPECODES = {"i": "int32", "q": "int64"}


def element_type(values: Array) -> str:
    return _ELEMENT_TYPES[values.dtype]


class Layout(NamedTuple):
    """A record's class, and for each field its kind and its element type, layout or value."""

    record: Any
    fields: tuple[tuple[Any, Any], ...]


class Table(Value, Generic[_Record]):
    """An array of records. Its `dtype` is their `Layout`."""

    def __getitem__(self, index: Operand) -> _Record:
        record, fields = self.dtype
        sizes = [{Rows: 2, None: 0}.get(kind, 1) for kind, _ in fields]
        word, values = Pointer(self.parts, "int64") + index * sum(sizes), []
        for (kind, detail), size in zip(fields, sizes, strict=True):
            if kind in (int, float):
                values.append(tiles.cast(word, detail)[0])
            elif kind:
                address = tiles.builder.get().load(tiles.typed(word, tiles.ADDRESS))
                values.append(kind([address, *(word[1].parts if kind is Rows else ())], detail))
            else:
                values.append(detail)
            word += size
        result: _Record = record(*values)
        return result


class Arguments:
    """Records as words, with the memory that they point to."""

    def __init__(self, record: Any, *rows: Mapping[str, Any]) -> None:
        """Each row gives an `array` or an `Array` for a pointer, and a matrix for `Rows`.

        For a table it gives more rows, or an `array` if all of the table's fields are integers.
        """
        self.words, self.held = array("q"), dict[str, Any]()
        self._rows = rows
        fields = [(int, "int64")] * len(record._fields)
        for row in rows:
            fields = [
                self._add(name, kind, row[name]) for name, kind in record.__annotations__.items()
            ]
        self.layout = Layout(record, tuple(fields))

    @property
    def address(self) -> int:
        return self.words.buffer_info()[0]

    def _add(self, name: str, kind: Any, value: Any) -> tuple[Any, Any]:
        if kind is int:
            self.words.append(value)
            return int, "int64"
        if kind is float:
            self.words.frombytes(struct.pack("f4x", value))
            return float, "float32"
        if kind in (Pointer, Rows):
            if isinstance(value, array):
                self.words.append(value.buffer_info()[0])
                return kind, _TYPECODES[value.typecode]
            self.words.append(value.ctypes.data)
            if kind is Rows:
                self.words.append(value.strides[0] // value.itemsize)
            return kind, element_type(value)
        if get_origin(kind) is not Table:
            return None, value
        is_flat = isinstance(value, array)
        self.held[name] = table = Arguments(get_args(kind)[0], *(() if is_flat else value))
        table.words = value if is_flat else table.words
        self.words.append(table.address)
        return Table, table.layout
