"""Notice an engine that has died or frozen, on any backend, and a thread that has died."""

import asyncio
import math
import threading
import traceback
from collections.abc import AsyncIterator, Callable

from tokenwire_backends import EngineDead, EngineStats
from tokenwire_backends.interface import Engine

_PERIOD_SECONDS = 0.5
# The margin lets a frozen engine be dealt with in good order wherever that is still possible.
LAST_RESORT_MARGIN_SECONDS = 15
_OUR_PACKAGES = ("tokenwire_server.", "tokenwire_backends.")


def watch_threads(on_death: Callable[[EngineDead], None]) -> None:
    """Call back on this event loop when an exception ends a thread that began in our own code.

    A yield loop or a hook may start a thread for one request, whose failure is not the server's.
    """
    loop, default_hook = asyncio.get_running_loop(), threading.excepthook

    def hook(death: threading.ExceptHookArgs) -> None:
        modules = (
            frame.f_globals.get("__name__", "")
            for frame, _ in traceback.walk_tb(death.exc_traceback)
        )
        target_module = next((name for name in modules if name != threading.__name__), "")
        if target_module.startswith(_OUR_PACKAGES):
            name, kind = threading.current_thread().name, death.exc_type.__name__
            error = EngineDead(f"the thread {name!r} ended with {kind}")
            error.__cause__ = death.exc_value
            loop.call_soon_threadsafe(on_death, error)
        else:
            default_hook(death)

    threading.excepthook = hook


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
