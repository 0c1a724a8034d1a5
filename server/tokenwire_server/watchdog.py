"""Notice an engine that has died or frozen, on any backend."""

import asyncio
import faulthandler
import sys
from collections.abc import Callable
from typing import NoReturn

from tokenwire_backends import Backend, EngineDead, EngineStats

_PERIOD_SECONDS = 0.5
# So that a frozen engine is dealt with in good order wherever that is still possible.
_LAST_RESORT_MARGIN_SECONDS = 15


async def watch_engine(
    backend: Backend, patience: float, on_pulse: Callable[[EngineStats], None]
) -> NoReturn:
    """Raises `EngineDead`."""
    while True:
        try:
            async with asyncio.timeout(patience):
                on_pulse(await backend.ping())
        except TimeoutError:
            cure = "if one step can take that long, raise --watchdog-seconds"
            raise EngineDead(f"it has been frozen for {patience:g} seconds; {cure}") from None
        await asyncio.sleep(_PERIOD_SECONDS)


def postpone_last_resort(patience: float) -> None:
    """Native code that freezes while it holds the GIL stops the event loop too. Unless this is
    called again in time, a thread that needs no GIL prints every stack and exits with 1."""
    seconds = patience + _LAST_RESORT_MARGIN_SECONDS
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.stderr)
