"""Read a GGUF file's header, to learn what kind of model it holds before that is loaded."""

import ctypes
from dataclasses import dataclass
from pathlib import Path

from tokenwire_backends.llama_cpp.library import api, bind

_POINTER, _TEXT, _INDEX = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64
_UINT32, _BOOL, _STRING = 4, 7, 8  # These are values of `gguf_type`.


class _Options(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", _POINTER))


_open = bind("gguf_init_from_file", _POINTER, _TEXT, _Options)
_close = bind("gguf_free", None, _POINTER)
_find_key = bind("gguf_find_key", _INDEX, _POINTER, _TEXT)
_find_tensor = bind("gguf_find_tensor", _INDEX, _POINTER, _TEXT)
_type_of = bind("gguf_get_kv_type", ctypes.c_int, _POINTER, _INDEX)
_count_tensors = bind("gguf_get_n_tensors", _INDEX, _POINTER)
_data_offset = bind("gguf_get_data_offset", ctypes.c_size_t, _POINTER)
_tensor_offset = bind("gguf_get_tensor_offset", ctypes.c_size_t, _POINTER, _INDEX)
_READERS = {
    _UINT32: bind("gguf_get_val_u32", ctypes.c_uint32, _POINTER, _INDEX),
    _BOOL: bind("gguf_get_val_bool", ctypes.c_bool, _POINTER, _INDEX),
    _STRING: bind("gguf_get_val_str", _TEXT, _POINTER, _INDEX),
}


def tensor_offsets(path: Path) -> list[int]:
    """Return where each tensor starts in a file, and none if it is not a GGUF file."""
    if not (file := _open(bytes(path), _Options(no_alloc=True))):
        return []
    try:
        return [_data_offset(file) + _tensor_offset(file, n) for n in range(_count_tensors(file))]
    finally:
        _close(file)


@dataclass(frozen=True)
class Header:
    pooling_type: int = api.LLAMA_POOLING_TYPE_NONE
    is_causal: bool = True
    token_types: int = 1
    has_pooler: bool = False  # A classification head has this dense layer, and then its output.
    has_classifier: bool = False
    dense_layers: int = 0  # These follow the pooling.


def read_header(path: Path) -> Header:
    """A file that cannot be read gives the defaults, and its load then names the cause."""
    if not (file := _open(bytes(path), _Options(no_alloc=True))):
        return Header()

    def value(key: bytes, kind: int) -> int | bytes | None:
        found = (index := _find_key(file, key)) >= 0 and _type_of(file, index) == kind
        return _READERS[kind](file, index) if found else None

    try:
        architecture = bytes(value(b"general.architecture", _STRING) or b"")
        # llama.cpp's own writer stores "unspecified", which is -1, without its sign.
        pooling_type = ctypes.c_int32(int(value(architecture + b".pooling_type", _UINT32) or 0))
        return Header(
            pooling_type=max(pooling_type.value, api.LLAMA_POOLING_TYPE_NONE),
            is_causal=value(architecture + b".attention.causal", _BOOL) is not False,
            token_types=int(value(b"tokenizer.ggml.token_type_count", _UINT32) or 1),
            has_pooler=_find_tensor(file, b"cls.weight") >= 0,
            has_classifier=_find_tensor(file, b"cls.output.weight") >= 0,
            dense_layers=sum(_find_tensor(file, b"dense_%d.weight" % n) >= 0 for n in (2, 3)),
        )
    finally:
        _close(file)
