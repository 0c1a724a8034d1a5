"""Encode each image once, and keep the result for the next question about it."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

from tokenwire_backends.images import MAX_OPEN_IMAGES, ImageFile
from tokenwire_backends.interface import Job
from tokenwire_backends.loading import host
from tokenwire_backends.runtime.cores import slow_work

_CACHE_BYTES = 256 * 2**20


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=_Sized)


class ImageCache(Generic[T]):
    """Only the event loop may use it. Jobs share an entry only if their cache salts are equal."""

    def __init__(
        self,
        prepare: Callable[[ImageFile], Any],
        finish: Callable[[Any, Hashable], Awaitable[T]],
        *,
        enabled: bool,
    ) -> None:
        """`prepare` blocks. `finish` turns its result and the entry's key into the entry."""
        self._prepare, self._finish = prepare, finish
        self._capacity = _CACHE_BYTES if enabled else 0
        self._entries: dict[Hashable, T] = {}  # The least recently used comes first.
        self._bytes = 0
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        self._threads = ThreadPoolExecutor(MAX_OPEN_IMAGES, "image")
        self.misses = 0

    async def entries(self, job: Job) -> list[T]:
        return [await self._entry(span.file, job.cache_salt) for span in job.images]

    async def _entry(self, file: ImageFile, salt: str) -> T:
        # A job waits for another that has the same image, and takes over if that one gives up.
        async with self._locks.setdefault(key := (file.digest, salt), asyncio.Lock()):
            if key in self._entries:
                entry = self._entries[key] = self._entries.pop(key)
                return entry
            # A cancelled job leaves at once, while the load waits for its thread.
            loading = asyncio.create_task(self._load(file, key))
            try:
                entry = await asyncio.shield(loading)
            finally:
                loading.cancel()
            self.misses += 1
            self._entries[key] = entry
            self._bytes += entry.nbytes
            # The newest stays even if it is too large alone.
            while self._bytes > self._capacity and len(self._entries) > bool(self._capacity):
                self._bytes -= self._entries.pop(next(iter(self._entries))).nbytes
            return entry

    async def _load(self, file: ImageFile, key: Hashable) -> T:
        async with file.reserve():
            preparing = asyncio.wrap_future(self._threads.submit(self._prepared, file))
            try:
                return await self._finish(await asyncio.shield(preparing), key)
            finally:
                # A thread cannot be stopped, so its memory stays reserved until it ends.
                await asyncio.gather(preparing, return_exceptions=True)

    def _prepared(self, file: ImageFile) -> Any:
        with slow_work():
            try:
                return self._prepare(file)
            finally:
                host.return_freed_memory()
