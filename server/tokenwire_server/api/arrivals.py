"""How a call ends whose request is too slow to arrive, over either API."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from tokenwire_server.core.errors import CallError, Reason, overloaded
from tokenwire_server.core.limiter import EvictingLimiter

_RETRY_SECONDS = 1


def stalled(seconds: float) -> CallError:
    return CallError(Reason.READER_STALLED, f"the request did not arrive in {seconds:g} seconds")


@asynccontextmanager
async def arriving(
    limiter: EvictingLimiter, tenant: str, stall_seconds: float | None = None
) -> AsyncIterator[Callable[[int], None]]:
    """Hold a slot of the limiter while the block reads, and give the function that enlarges it."""
    try:
        async with asyncio.timeout(stall_seconds) as stall, limiter.slot(tenant) as grow:
            yield grow
    except TimeoutError:
        if stall_seconds and stall.expired():
            raise stalled(stall_seconds) from None
        raise overloaded("too many requests are arriving", _RETRY_SECONDS) from None
