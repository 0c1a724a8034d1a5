"""Keep the weights that exceed a memory cap in a file, and read them just ahead of their use.

This is FlexGen's method. A step reads each weight once for its whole batch, the reading overlaps
the computing, and what is read is already in the kernels' own format, which may have 8 bits.
"""

import fcntl
import mmap
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tokenwire_backends.transformers.cpu.compiler.arguments import Array
from tokenwire_backends.transformers.cpu.memory import Arena, Tiles, huge_zeros

# Layers are cut into chunks of about this size, so that the buffers need not fit the largest one.
_CHUNK_BYTES = 8 * 2**20
_BUFFERS, _READERS = 8, 4
_BUFFERS_SHARE = 1 / 4  # The buffers take at most this share of a small cap.


@dataclass(frozen=True, eq=False)
class _Chunk:
    offset: int
    size: int


class _Read(NamedTuple):
    chunk: _Chunk
    buffer: Array
    done: Future[None]


class OffloadingArena(Arena):
    """An arena that keeps an even share of all layers, so that the disk is evenly busy."""

    def __init__(self, folder: Path, cap_bytes: int, weights: int) -> None:
        """`weights` is how many will be stored, and `cap_bytes` what they may take in memory."""
        super().__init__()
        self._chunk_bytes = min(_CHUNK_BYTES, int(cap_bytes * _BUFFERS_SHARE) // _BUFFERS)
        self._room, self._weights_left = cap_bytes - _BUFFERS * self._chunk_bytes, weights
        self._credit = 0.0  # This much of the room has been earned and not yet used.
        self._file = _WeightFile(folder)

    def store(
        self,
        panels: int,
        panel_bytes: int,
        pack: Callable[[range, Array], None],
        *,
        weights: int,
    ) -> Iterator[Tiles]:
        step = max(self._chunk_bytes // panel_bytes, 1)
        share = self._room * min(weights / max(self._weights_left, 1), 1)
        self._room, self._weights_left = self._room - int(share), self._weights_left - weights
        for first in range(0, panels, step):
            part = range(first, min(first + step, panels))
            self._credit += share * len(part) / panels
            if (size := len(part) * panel_bytes) <= self._credit:
                self._credit -= size
                pack(part, memory := self.zeros(size))
                yield Tiles(part, memory)
            else:
                chunk = self._file.append(size, partial(pack, part))
                self.offloaded_bytes += size
                yield Tiles(part, self.zeros(0), partial(self._file.fetch, chunk))


class _WeightFile:
    """A file with no name, which ends with the process. Only the engine thread may use it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        # Steps read the file in a cycle, so a page cache that is smaller would never hit.
        with suppress(AttributeError, OSError):  # Not every file system can bypass it.
            fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT)
        self._readers = ThreadPoolExecutor(_READERS, "weights")
        self._size = self._buffer_bytes = 0
        self._free: list[Array] = []
        self._ahead: deque[_Read] = deque()
        self._current: _Read | None = None
        # A model's code decides the order of its layers, so each step teaches it to the next.
        self._following: dict[_Chunk, _Chunk] = {}

    def append(self, size: int, fill: Callable[[Array], None]) -> _Chunk:
        """Add a chunk, which `fill` writes into the zeros that it is given."""
        chunk = _Chunk(self._size, size + -size % mmap.PAGESIZE)
        if chunk.size > self._buffer_bytes:
            self._buffer_bytes = chunk.size
            self._free = [huge_zeros(chunk.size, dtype="int8") for _ in range(_BUFFERS)]
        buffer = self._free[0][: chunk.size]
        buffer[:] = 0
        fill(buffer)
        left = buffer.data
        while left:
            left = left[self._file.write(left) :]
        self._size += chunk.size
        return chunk

    def fetch(self, chunk: _Chunk) -> int:
        """Return the address of a chunk, which is valid until the next call."""
        if self._current:
            self._following[self._current.chunk] = chunk
            self._free.append(self._current.buffer)
        if not (self._ahead and self._ahead[0].chunk is chunk):
            wait([read.done for read in self._ahead])
            self._free += (read.buffer for read in self._ahead)
            self._ahead.clear()
            self._start_reading(chunk)
        while self._free and (following := self._following.get(self._ahead[-1].chunk)):
            self._start_reading(following)
        self._current = self._ahead.popleft()
        self._current.done.result()
        return self._current.buffer.ctypes.data

    def _start_reading(self, chunk: _Chunk) -> None:
        buffer = self._free.pop()
        self._ahead.append(_Read(chunk, buffer, self._readers.submit(self._read, chunk, buffer)))

    def _read(self, chunk: _Chunk, buffer: Array) -> None:
        target = buffer.data[: chunk.size]
        if os.preadv(self._file.fileno(), [target], chunk.offset) < chunk.size:
            raise OSError("the file of offloaded weights was cut short")
