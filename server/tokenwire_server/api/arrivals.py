"""How a call ends whose request is too slow to arrive, over either API."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from tokenwire_server.core.errors import CallError, Reason, overloaded
from tokenwire_server.core.limiter import EvictingLimiter

_RETRY_SECONDS = 1


@asynccontextmanager
async def arriving(
    limiter: EvictingLimiter, tenant: str, stall_seconds: float | None = None
) -> AsyncIterator[Callable[[int], None]]:
    """Hold a slot of the limiter while the block reads, and give the function that enlarges it."""
    try:
        async with asyncio.timeout(stall_seconds) as stall, limiter.slot(tenant) as grow:
            yield grow
    except TimeoutError:
        if stall.expired():
            message = f"the request did not arrive in {stall_seconds:g} seconds"
            raise CallError(Reason.READER_STALLED, message) from None
        raise overloaded("too many requests are arriving", _RETRY_SECONDS) from None
