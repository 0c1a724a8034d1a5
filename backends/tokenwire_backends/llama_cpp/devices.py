"""llama.cpp's devices, and how much of each one's memory a context takes."""

import ctypes
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tokenwire_backends.llama_cpp.library import bind

# The package has no names for these values of `ggml_backend_dev_type`.
_CPU, _GPU, _INTEGRATED_GPU, _ACCELERATOR = range(4)

_pointer, _size = ctypes.c_void_p, ctypes.c_size_t
_device_count = bind("ggml_backend_dev_count", _size)
_device_at = bind("ggml_backend_dev_get", _pointer, _size)
_device_type = bind("ggml_backend_dev_type", ctypes.c_int, _pointer)
_device_name = bind("ggml_backend_dev_name", ctypes.c_char_p, _pointer)
_device_memory = bind("ggml_backend_dev_memory", None, _pointer, *[ctypes.POINTER(_size)] * 2)
_buffer_device = bind("ggml_backend_buft_get_device", _pointer, _pointer)
_buffer_is_host = bind("ggml_backend_buft_is_host", ctypes.c_bool, _pointer)


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int = field(compare=False)
    unified: bool = False  # Its memory is the host's.


@dataclass(frozen=True)
class MemoryUse:
    """Bytes by device, where `None` is the host."""

    weights: Counter[Gpu | None] = field(default_factory=Counter)
    cache: Counter[Gpu | None] = field(default_factory=Counter)
    compute: Counter[Gpu | None] = field(default_factory=Counter)


def gpus() -> list[Gpu]:
    devices = map(_device_at, range(_device_count()))
    return [_gpu(each) for each in devices if _device_type(each) in (_GPU, _INTEGRATED_GPU)]


def _gpu(device: int) -> Gpu:
    free, total = _size(), _size()
    _device_memory(device, free, total)
    name = _device_name(device).decode().lower()
    # Metal calls itself a discrete GPU.
    return Gpu(name, free.value, _device_type(device) == _INTEGRATED_GPU or name.startswith("mtl"))


# llama.cpp gives its figures only through a C++ function, as a `std::map`. That is a binary tree,
# whose links lie at these words in libc++ and in libstdc++. In both, a node's entry follows at 4.
_ROOT, _CHILDREN = (1, slice(0, 2)) if sys.platform == "darwin" else (2, slice(2, 4))


class _Map(ctypes.Structure):
    _fields_ = (("words", _size * 6),)


_breakdown = bind("_Z26llama_get_memory_breakdownPK13llama_context", _Map, _pointer)


def memory_use(context: Any) -> MemoryUse:
    use = MemoryUse()
    for buffer_type, weights, cache, compute in _entries(_breakdown(context).words[_ROOT]):
        device = None if _buffer_is_host(buffer_type) else _buffer_device(buffer_type)
        gpu = _gpu(device) if device and _device_type(device) not in (_CPU, _ACCELERATOR) else None
        use.weights[gpu] += weights
        use.cache[gpu] += cache
        use.compute[gpu] += compute
    return use


def _entries(node: int) -> Iterator[list[int]]:
    if node:
        words = list((_size * 8).from_address(node))
        yield words[4:]
        for child in words[_CHILDREN]:
            yield from _entries(child)
