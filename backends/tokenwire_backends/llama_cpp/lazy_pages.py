"""Let llama.cpp's KV cache take pages only as it fills.

llama.cpp zeroes a new cache with `memset`, which makes all of it resident. A ggml buffer is a table
of functions, so a host buffer can be given a `clear` that maps untouched zero pages instead. The
tables' layouts are those of `ggml-backend-impl.h` in the pinned version.
"""

import ctypes
import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tokenwire_backends.llama_cpp.library import bind

_pointer, _size, _int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
# These are the places of `alloc_buffer` in a buffer type's table, and of `clear` in a buffer's.
_ALLOCATE, _CLEAR = 1, 9
_MAP_FIXED = 0x10  # Linux and macOS agree on this, and Python has no name for it.

_base = bind("ggml_backend_buffer_get_base", _pointer, _pointer)
_length = bind("ggml_backend_buffer_get_size", _size, _pointer)
_map = ctypes.CFUNCTYPE(_pointer, _pointer, _size, _int, _int, _int, ctypes.c_int64)(
    ("mmap", ctypes.CDLL(None))
)
_Allocate = ctypes.CFUNCTYPE(_pointer, _pointer, _size)
_host_type = ctypes.cast(bind("ggml_backend_cpu_buffer_type", _pointer)(), ctypes.POINTER(_pointer))
_own_allocate = _Allocate(_host_type[_ALLOCATE])
_lock = threading.Lock()


@contextmanager
def lazy_pages() -> Iterator[None]:
    """Have the host buffers that llama.cpp allocates meanwhile zeroed without being touched."""
    with _lock:
        _host_type[_ALLOCATE] = ctypes.cast(_lazy_allocate, _pointer)
        try:
            yield
        finally:
            _host_type[_ALLOCATE] = ctypes.cast(_own_allocate, _pointer)


def _allocate(buffer_type: int, size: int) -> int | None:
    buffer: int | None = _own_allocate(buffer_type, size)
    if buffer:
        ctypes.cast(buffer, ctypes.POINTER(_pointer))[_CLEAR] = ctypes.cast(_lazy_clear, _pointer)
    return buffer


def _clear(buffer: int, value: int) -> None:
    start = _base(buffer)
    end = start + _length(buffer)
    # The partial pages at either end also hold the allocator's own data.
    first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if value == 0 and first < last and _map(first, last - first, access, flags, -1, 0) == first:
        ctypes.memset(start, 0, first - start)
        ctypes.memset(last, 0, end - last)
    else:
        ctypes.memset(start, value, end - start)


_lazy_allocate = _Allocate(_allocate)
_lazy_clear = ctypes.CFUNCTYPE(None, _pointer, ctypes.c_uint8)(_clear)
