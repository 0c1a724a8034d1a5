"""Write a stream to its caller, and watch the silences on both sides."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_server.edge.statuses import Context
from tokenwire_server.errors import CallError, Reason

HEARTBEAT_SECONDS = 5.0


class Writer:
    """One timer for the whole call, which looks at a timestamp: a message then costs no timer."""

    def __init__(self, context: Context, stall_seconds: float) -> None:
        self._context = context
        self._stall_seconds = stall_seconds
        self._loop = asyncio.get_running_loop()
        self._writing = False
        self._since = self._loop.time()  # When the last write began or ended.

    async def write(self, message: pb.GenerateResponse) -> None:
        self._writing, self._since = True, self._loop.time()
        await self._context.write(message.SerializeToString())
        self._writing, self._since = False, self._loop.time()

    @asynccontextmanager
    async def watched(self, on_silence: Callable[[], None]) -> AsyncIterator[None]:
        """Calls `on_silence` when a heartbeat is due; raises if a write is stuck for too long."""
        period = min(HEARTBEAT_SECONDS, self._stall_seconds)

        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            now = self._loop.time()
            due = self._since + (self._stall_seconds if self._writing else HEARTBEAT_SECONDS)
            if now < due:
                timer = self._loop.call_at(min(due, now + period), check)
            elif self._writing:
                stall.reschedule(now)
            else:
                on_silence()
                timer = self._loop.call_at(now + period, check)

        timer = self._loop.call_at(self._since + period, check)
        try:
            async with asyncio.timeout(None) as stall:
                yield
        except TimeoutError:
            message = f"the stream was not read for {self._stall_seconds:g} seconds"
            raise CallError(Reason.READER_STALLED, message) from None
        finally:
            timer.cancel()
