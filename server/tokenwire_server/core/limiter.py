"""A concurrency limit for probes and scrapes, which need no token."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class EvictingLimiter:
    """When it is full, it evicts the oldest holder, so that idle strangers keep nobody out."""

    def __init__(self, slots: int, *, timeout: float | None = None, grace: float = 0) -> None:
        """A slot may be held for `timeout` seconds, and is safe from eviction for `grace`."""
        self._slots, self._timeout, self._grace = slots, timeout, grace
        self._arrivals: dict[asyncio.Timeout, float] = {}

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Raise `TimeoutError` if the block gets no slot, is evicted, or runs out of time."""
        if len(self._arrivals) == self._slots:
            self._evict()
        async with asyncio.timeout(self._timeout) as holder:
            self._arrivals[holder] = time.monotonic()
            try:
                yield
            finally:
                self._arrivals.pop(holder, None)

    def _evict(self) -> None:
        oldest, arrival = next(iter(self._arrivals.items()))
        if time.monotonic() - arrival < self._grace:
            raise TimeoutError
        del self._arrivals[oldest]
        if not oldest.expired():
            oldest.reschedule(0)
