"""The metadata and the tensors of a GGUF model, which may be split into several files.

The `gguf` package's own reader takes many seconds on a large vocabulary.
"""

import math
import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading.gguf.names import gguf_parts

_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_length_at = struct.Struct("<Q").unpack_from
_DAMAGE = (ValueError, LookupError, OverflowError, struct.error)
# These are the `struct` codes of the other types of metadata.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int


# These are the types that our kernels read, by their numbers in ggml.
TENSOR_TYPES = {
    0: TensorType("float32", 1, 4),
    1: TensorType("float16", 1, 2),
    30: TensorType("bfloat16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    20: TensorType("IQ4_NL", 32, 18),
    23: TensorType("IQ4_XS", 256, 136),
    39: TensorType("MXFP4", 32, 17),
}


@dataclass(frozen=True, slots=True)
class GgufTensor:
    """Where a tensor lies. All of its dimensions but the last count as rows."""

    path: Path
    offset: int
    shape: tuple[int, ...]  # The outermost dimension comes first, as in torch.
    type_id: int  # All that follows needs this to be one of `TENSOR_TYPES`.

    @property
    def format(self) -> str:
        return TENSOR_TYPES[self.type_id].name

    @property
    def out_features(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def in_features(self) -> int:
        return self.shape[-1]

    @property
    def row_bytes(self) -> int:
        _, weights, size = TENSOR_TYPES[self.type_id]
        return self.in_features // weights * size

    def __getitem__(self, index: int) -> "GgufTensor":
        """Return a part along the first dimension, such as one expert's matrix."""
        size = self.out_features // self.shape[0] * self.row_bytes
        return replace(
            self, offset=self.offset + range(self.shape[0])[index] * size, shape=self.shape[1:]
        )

    def read(self, rows: range) -> NDArray[np.uint8]:
        """Map some rows. They take no memory once the array is dropped."""
        start = self.offset + rows.start * self.row_bytes
        shape = len(rows), self.row_bytes
        return np.asarray(np.memmap(str(self.path), np.uint8, "r", start, shape))


@dataclass(frozen=True, slots=True)
class Strings:
    """An array of strings in the metadata, which is read only if it is needed."""

    path: Path
    offset: int
    count: int

    def __len__(self) -> int:
        return self.count

    def texts(self) -> Iterator[str]:
        with _Reader(self.path, self.offset) as reader:
            yield from reader.texts(self.count)


class GgufFile:
    """A model's header. In `metadata`, an array is a NumPy array or `Strings`."""

    def __init__(self, path: Path) -> None:
        """`path` is the model's first part."""
        self.paths = gguf_parts(path)
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, GgufTensor] = {}
        for part in self.paths:
            try:
                metadata, tensors = _read_header(part)
            except FileNotFoundError as error:
                hint = "put all its parts in one folder"
                raise LoadError(f"{path.name} lacks its part {part.name}; {hint}") from error
            except OSError as error:
                raise LoadError(f"cannot read {part} ({error.strerror}); check the file") from error
            except _DAMAGE as error:
                what = f"{part.name} is not a readable GGUF file ({error})"
                raise LoadError(f"{what}; download or convert it again") from error
            self.metadata = metadata | self.metadata
            self.tensors |= tensors
        if len(self.tensors) != self.metadata.get("split.tensors.count", len(self.tensors)):
            hint = "put all its parts in one folder, under their own names"
            raise LoadError(f"{path.name} is one part of a split model; {hint}")
        self.architecture = str(self.metadata.get("general.architecture", ""))

    def setting(self, key: str, default: Any = None) -> Any:
        """Return one of the architecture's own keys, such as `block_count`."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def tensor_offsets(self, path: Path) -> list[int]:
        return [each.offset for each in self.tensors.values() if each.path == path]


def tensor_offsets(path: Path) -> list[int]:
    """Return where each tensor starts in one file, and none if it is not a GGUF file."""
    try:
        return [tensor.offset for tensor in _read_header(path)[1].values()]
    except _DAMAGE:
        return []


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    with _Reader(path) as reader:
        magic, version, tensor_count, key_count = reader.unpack("4sIQQ")
        if magic != b"GGUF" or version not in _VERSIONS:
            raise ValueError("it is not of version 2 or 3, in little-endian order")
        metadata = {reader.text(): reader.value(*reader.unpack("I")) for _ in range(key_count)}
        entries: dict[str, tuple[Any, ...]] = {
            reader.text(): (reader.unpack(f"{reader.unpack('I')[0]}Q"), *reader.unpack("IQ"))
            for _ in range(tensor_count)
        }
        alignment = metadata.get("general.alignment", 32)
        if not (isinstance(alignment, int) and alignment > 0):
            raise ValueError("its alignment is not valid")
        start = reader.offset + -reader.offset % alignment
    tensors = {
        name: GgufTensor(path, start + offset, shape[::-1] or (1,), type_id)
        for name, (shape, type_id, offset) in entries.items()
    }
    size = path.stat().st_size
    for name, tensor in tensors.items():
        if not (kind := TENSOR_TYPES.get(tensor.type_id)):
            continue
        if tensor.in_features % kind.block_weights:
            raise ValueError(f"the rows of {name} are not whole blocks")
        if tensor.offset + tensor.out_features * tensor.row_bytes > size:
            raise ValueError("it is cut short")
    return metadata, tensors


class _Reader:
    def __init__(self, path: Path, offset: int = 0) -> None:
        self._path, self.offset = path, offset
        with path.open("rb") as file:
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __enter__(self) -> "_Reader":
        return self

    def __exit__(self, *_: object) -> None:
        self._data.close()

    def take(self, size: int) -> bytes:
        start, self.offset = self.offset, self.offset + size
        if self.offset > len(self._data):
            raise ValueError("it is cut short")
        return self._data[start : self.offset]

    def unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))

    def text(self) -> str:
        return self.take(*self.unpack("Q")).decode(errors="replace")

    def texts(self, count: int) -> Iterator[str]:
        """Yield the strings of an array that `value` has checked.

        Each ends at a null byte, as in llama.cpp. Escapes keep those that are not UTF-8 distinct.
        """
        data, end = self._data, self.offset
        for _ in range(count):
            start = end + 8
            end = start + _length_at(data, end)[0]
            text = data[start:end].decode("utf-8", "backslashreplace")
            yield text.partition("\0")[0] if "\0" in text else text

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.unpack(_NUMBERS[kind])[0]
        kind, count = self.unpack("IQ")
        if kind != _STRING:
            dtype = np.dtype(f"<{_NUMBERS[kind]}")
            return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        strings = Strings(self._path, self.offset, count)
        for _ in range(count):
            self.offset += 8 + _length_at(self._data, self.offset)[0]
        self.take(0)  # This checks that the last string is whole.
        return strings
