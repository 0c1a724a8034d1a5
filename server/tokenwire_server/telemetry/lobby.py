"""A bound on probes and scrapes, which need no token."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Lobby:
    """When it is full, the oldest visit ends, so that idle strangers cannot keep others out."""

    def __init__(self, places: int, *, timeout: float | None = None, grace: float = 0) -> None:
        """A visit ends after `timeout` seconds, and keeps its place for at least `grace`."""
        self._places, self._timeout, self._grace = places, timeout, grace
        self._arrivals: dict[asyncio.Timeout, float] = {}

    @asynccontextmanager
    async def visit(self) -> AsyncIterator[None]:
        """Raise `TimeoutError` if the visit gets no place, loses it, or runs out of time."""
        if len(self._arrivals) == self._places:
            self._evict()
        async with asyncio.timeout(self._timeout) as visit:
            self._arrivals[visit] = time.monotonic()
            try:
                yield
            finally:
                self._arrivals.pop(visit, None)

    def _evict(self) -> None:
        oldest, arrival = next(iter(self._arrivals.items()))
        if time.monotonic() - arrival < self._grace:
            raise TimeoutError
        del self._arrivals[oldest]
        if not oldest.expired():
            oldest.reschedule(0)
