"""The threads on which requests are decoded and preprocessed, away from the event loop."""

import asyncio
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenwire_server.core import limits
from tokenwire_server.core.errors import overloaded

T = TypeVar("T")

_LARGE_REQUEST_BYTES = 64 * 2**10
_BYTES_OF_A_CALL = 16 * 2**10  # The transport and the handler hold about this much for each.
_RETRY_SECONDS = 1


class WorkerPools:
    """Large requests wait only for each other, and never take more than one core."""

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(4, "request")
        self._large = ThreadPoolExecutor(1, "large-request")
        self._backlog_bytes: Counter[ThreadPoolExecutor] = Counter()

    async def run(self, work: Callable[[], T], request_bytes: int) -> T:
        pool = self._large if request_bytes > _LARGE_REQUEST_BYTES else self._small
        if self._backlog_bytes[pool] >= limits.BACKLOG_BYTES:
            raise overloaded("too many requests wait to be read", _RETRY_SECONDS)
        self._backlog_bytes[pool] += request_bytes + _BYTES_OF_A_CALL
        try:
            return await asyncio.wrap_future(pool.submit(work))
        finally:
            self._backlog_bytes[pool] -= request_bytes + _BYTES_OF_A_CALL
