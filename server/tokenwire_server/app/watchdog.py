"""Notice an engine that has died or frozen, on any backend."""

import asyncio
import math
from collections.abc import AsyncIterator

from tokenwire_backends import EngineDead, EngineStats
from tokenwire_backends.interface import Engine

_PERIOD_SECONDS = 0.5
# The margin lets a frozen engine be dealt with in good order wherever that is still possible.
LAST_RESORT_MARGIN_SECONDS = 15


async def heartbeats(backend: Engine, timeout: float) -> AsyncIterator[EngineStats]:
    """Yield the engine's answer to each ping, and raise `EngineDead` once it gives none."""
    while True:
        yield await _ping(backend, timeout)
        await asyncio.sleep(_PERIOD_SECONDS)


async def _ping(backend: Engine, timeout: float) -> EngineStats:
    """Wait in short periods, so that a pause of the whole process uses up only one of them."""
    periods = math.ceil(timeout / _PERIOD_SECONDS)
    ping = asyncio.ensure_future(backend.ping())
    try:
        for _ in range(periods):
            await asyncio.wait([ping], timeout=timeout / periods)
            if ping.done():
                return ping.result()
    finally:
        ping.cancel()
    hint = "if one step can take that long, raise --watchdog-seconds"
    raise EngineDead(f"it has been frozen for {timeout:g} seconds; {hint}")
