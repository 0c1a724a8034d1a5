"""The memory in which images are decoded and resized, for which tenants take turns."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from tokenwire_backends.errors import EngineDead, causes, is_failed_allocation
from tokenwire_backends.images import MAX_IMAGE_MEMORY, MAX_OPEN_IMAGES
from tokenwire_backends.loading import host
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.fair_share import FairSemaphore

log = logging.getLogger(__name__)


class ImageBudget:
    """The bytes that the open images may hold together. Only the event loop may use it."""

    def __init__(self) -> None:
        self._turns = FairSemaphore(MAX_OPEN_IMAGES)
        self._held = 0
        # An image that waits for memory holds this, so that smaller ones cannot pass it for ever.
        self._next = asyncio.Lock()
        self._released = asyncio.Event()

    @asynccontextmanager
    async def reserve(self, tenant: str, size: int) -> AsyncIterator[None]:
        """Wait for the tenant's turn and for `size` bytes, and hold both."""
        permit = self._turns.request(tenant, time.monotonic())
        try:
            await asyncio.shield(asyncio.wrap_future(permit))
            await self._take(size)
            try:
                with reporting_out_of_memory():
                    yield
            finally:
                self._held -= size
                self._released.set()
        finally:
            self._turns.release(permit)

    async def _take(self, size: int) -> None:
        async with self._next:
            # A container would kill the process rather than refuse it the memory.
            while self._held + size > min(MAX_IMAGE_MEMORY, free := host.free_memory()):
                if not self._held:
                    raise too_little_memory(size, free)
                self._released.clear()
                await self._released.wait()
            self._held += size


@contextmanager
def reporting_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (CallError, EngineDead):
        raise
    except Exception as error:
        if not any(map(is_failed_allocation, causes(error))):
            raise
        raise _out_of_memory("an allocation failed") from None


def too_little_memory(needed: int, free: int) -> CallError:
    return _out_of_memory(f"it needs {needed >> 20} MiB, and {free >> 20} MiB is free")


def _out_of_memory(cause: str) -> CallError:
    message = f"the server is out of memory for an image: {cause}"
    log.warning("%s", message)
    return CallError(Reason.OUT_OF_MEMORY, message)
