"""Read requests within a bound on memory, although gRPC does not tell how much of one has come.

A call that is being read counts as a request of the largest size. One that waits to be read holds
only its flow-control window.
"""

import asyncio
from contextlib import ExitStack
from weakref import WeakValueDictionary

from tokenwire_server.api import arrivals
from tokenwire_server.api.grpc.statuses import Context
from tokenwire_server.core import limits
from tokenwire_server.core.limiter import EvictingLimiter

WINDOW_BYTES = 64 * 2**10
MAX_READING = limits.BACKLOG_BYTES // limits.REQUEST_BYTES
MAX_WAITING = limits.BACKLOG_BYTES // WINDOW_BYTES
# A tenant's calls take turns to be read, so that a burst of large requests evicts none of its own.
_PERMITS_PER_TENANT = MAX_READING // 2
_PERMIT_SECONDS = 5  # A read that takes longer goes on, but lets the tenant's next call begin.


class ArrivingRequests:
    def __init__(self, stall_seconds: float) -> None:
        self._stall_seconds = stall_seconds
        self._waiting, self._reading = (
            EvictingLimiter(MAX_WAITING),
            EvictingLimiter(MAX_READING - 1),
        )
        self._first_place_is_taken = False
        self._permits = WeakValueDictionary[str, asyncio.Semaphore]()

    async def read(self, context: Context, tenant: str) -> object:
        """One call at a time is read outside the limiters, which would delay a short call."""
        if self._first_place_is_taken:
            return await self._read_within_limits(context, tenant)
        self._first_place_is_taken = True
        try:
            async with asyncio.timeout(self._stall_seconds):
                return await context.read()
        except TimeoutError:
            raise arrivals.stalled(self._stall_seconds) from None
        finally:
            self._first_place_is_taken = False

    async def _read_within_limits(self, context: Context, tenant: str) -> object:
        permits = self._permits.setdefault(tenant, asyncio.Semaphore(_PERMITS_PER_TENANT))
        async with arrivals.arriving(self._waiting, tenant, self._stall_seconds):
            await permits.acquire()
            with ExitStack() as permit:
                permit.callback(permits.release)
                expiry = asyncio.get_running_loop().call_later(_PERMIT_SECONDS, permit.close)
                permit.callback(expiry.cancel)
                async with arrivals.arriving(self._reading, tenant):
                    return await context.read()
