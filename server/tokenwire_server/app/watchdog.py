"""Notice an engine that has died or frozen, on any backend."""

import asyncio
import faulthandler
import sys
from collections.abc import AsyncIterator

from tokenwire_backends import Backend, EngineDead, EngineStats, TextBackend

_PERIOD_SECONDS = 0.5
# The margin lets a frozen engine be dealt with in good order wherever that is still possible.
LAST_RESORT_MARGIN_SECONDS = 15


async def heartbeats(backend: Backend | TextBackend, timeout: float) -> AsyncIterator[EngineStats]:
    """Yield the engine's answer to each ping, and raise `EngineDead` once it gives none."""
    while True:
        try:
            yield await asyncio.wait_for(backend.ping(), timeout)
        except TimeoutError:
            hint = "if one step can take that long, raise --watchdog-seconds"
            raise EngineDead(f"it has been frozen for {timeout:g} seconds; {hint}") from None
        await asyncio.sleep(_PERIOD_SECONDS)


def postpone_last_resort(timeout: float) -> None:
    """Native code that freezes while it holds the GIL stops the event loop too. Unless this is
    called again in time, a thread that needs no GIL prints every stack and exits with 1."""
    seconds = timeout + LAST_RESORT_MARGIN_SECONDS
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.stderr)
