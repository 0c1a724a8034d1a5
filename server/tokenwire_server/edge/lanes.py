"""The threads on which requests are parsed and tokenized, away from the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenwire_server.errors import overloaded

T = TypeVar("T")

_LARGE_REQUEST_BYTES = 64 * 2**10
_BACKLOG_BYTES = 256 * 2**20
_BYTES_OF_A_CALL = 16 * 2**10  # About what gRPC and the handler hold for one, its request aside.
_RETRY_SECONDS = 1


class _Lane:
    def __init__(self, name: str, threads: int) -> None:
        self.threads = ThreadPoolExecutor(threads, name)
        self.backlog_bytes = 0


class Lanes:
    """Large requests wait only for each other, and never take more than one core."""

    def __init__(self) -> None:
        self._small, self._large = _Lane("request", 4), _Lane("large-request", 1)

    async def run(self, work: Callable[[bytes], T], payload: bytes) -> T:
        lane = self._large if len(payload) > _LARGE_REQUEST_BYTES else self._small
        if lane.backlog_bytes >= _BACKLOG_BYTES:
            raise overloaded("too many requests wait to be read", _RETRY_SECONDS)
        lane.backlog_bytes += len(payload) + _BYTES_OF_A_CALL
        try:
            return await asyncio.wrap_future(lane.threads.submit(work, payload))
        finally:
            lane.backlog_bytes -= len(payload) + _BYTES_OF_A_CALL
