"""The event loops on which `on_output` hooks run, apart from the server's own."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_BLOCKED_SECONDS = 0.05  # A call that takes this long counts as blocking.
_SPREAD_SECONDS = 10  # For this long after one, each call gets a loop to itself.
_MOST_LOOPS = 64


class HookLoops:
    """Hooks that never block share one loop, so they may start tasks and need no lock."""

    def __init__(self) -> None:
        self._loops: list[_Loop] = []
        self._spread_until = -math.inf

    async def run(self, function: Callable[[], T]) -> T:
        """Make the call, and move it to another loop if it is held up by one that blocks."""
        while True:
            loop = self._choose()
            result = asyncio.wrap_future(call := loop.submit(function))
            try:
                while not result.done():
                    await asyncio.wait([result], timeout=_BLOCKED_SECONDS)
                    if (now := time.monotonic()) > loop.call_started + _BLOCKED_SECONDS:
                        self._spread_until = now + _SPREAD_SECONDS
                        if call.cancel():
                            break
                else:
                    return result.result()
            finally:
                result.cancel()

    def _choose(self) -> "_Loop":
        if self._loops and time.monotonic() > self._spread_until:
            return self._loops[0]
        if all(loop.calls for loop in self._loops) and len(self._loops) < _MOST_LOOPS:
            self._loops.append(_Loop())
        return min(self._loops, key=lambda loop: len(loop.calls))


class _Loop:
    def __init__(self) -> None:
        self.calls: set[Future[Any]] = set()  # These are waiting or running.
        self.call_started = math.inf  # It is finite only while a call runs.
        self._events = asyncio.new_event_loop()
        threading.Thread(target=self._events.run_forever, name="output-hook", daemon=True).start()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        call = Future[T]()
        self.calls.add(call)
        call.add_done_callback(self.calls.discard)
        self._events.call_soon_threadsafe(self._call, function, call)
        return call

    def _call(self, function: Callable[[], T], call: Future[T]) -> None:
        if not call.set_running_or_notify_cancel():
            return
        self.call_started = time.monotonic()
        try:
            call.set_result(function())
        except Exception as error:
            call.set_exception(error)
        self.call_started = math.inf
