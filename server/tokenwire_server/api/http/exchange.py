"""One request and its response, over ASGI."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from email.utils import formatdate
from functools import lru_cache

from starlette.types import Receive, Scope, Send

from tokenwire_server.api.arrivals import arriving
from tokenwire_server.api.http import errors
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.limiter import EvictingLimiter

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # Without this, nginx holds events back.
}
_SLICE_BYTES = 256 * 2**10
_CALL_BYTES = 32 * 2**10  # A call and its connection take about this much beside the body.
_TIMED_OUT = 408
_REQUEST_ID = re.compile(rf"[!-~]{{1,{limits.REQUEST_ID_CHARACTERS}}}")


class Exchange:
    """Its task is cancelled when the caller leaves, inside `until_disconnect`."""

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        stall_seconds: float,
        last_headers: Callable[[], dict[str, str]],
    ) -> None:
        """`last_headers` gives those that are known only as the response begins."""
        self.scope, self._receive, self._send = scope, receive, send
        self._stall_seconds, self._last_headers = stall_seconds, last_headers
        self.headers = {k.decode(): v.decode("latin-1") for k, v in scope["headers"]}
        self.response_headers: dict[str, str] = {}
        self.status: int | None = None  # It is set once the response has begun.
        self._body_is_withheld = "expect" in self.headers
        self._watcher: asyncio.Task[None] | None = None
        self._disconnected = False

    @asynccontextmanager
    async def until_disconnect(self) -> AsyncIterator[None]:
        """End the block quietly if the caller leaves."""
        try:
            yield
        except asyncio.CancelledError:
            if not self._disconnected:
                raise
        finally:
            if self._watcher:
                self._watcher.cancel()

    def name_request(self, wanted: str, otherwise: str) -> str:
        """Give the response an id that a header can hold. Each SDK reads a header of its own."""
        request_id = wanted if _REQUEST_ID.fullmatch(wanted) else otherwise
        self.response_headers |= dict.fromkeys(("x-request-id", "request-id"), request_id)
        return request_id

    async def read_body(self, bodies: EvictingLimiter, tenant: str) -> bytes:
        """`bodies` bounds the bytes of all bodies that are still arriving."""
        if int(self.headers.get("content-length", 0)) > limits.REQUEST_BYTES:
            raise errors.too_large()
        if self.headers.get("content-encoding", "identity").lower() != "identity":
            message = "a compressed body is not supported"
            raise CallError(Reason.UNSUPPORTED, message, field="Content-Encoding", http_status=415)
        self._body_is_withheld = False
        body, connection = bytearray(), self.scope["state"]
        connection["claim"](tenant)
        async with arriving(bodies, tenant, self._stall_seconds) as grow:
            grow(_CALL_BYTES)
            while (part := await self._receive())["type"] == "http.request":
                grow(len(part["body"]))
                body += part.pop("body")  # No second copy may stay while the next is awaited.
                if len(body) > limits.REQUEST_BYTES:
                    raise errors.too_large()
                if not part["more_body"]:
                    connection["pin"]()
                    self._watcher = asyncio.create_task(self._watch(asyncio.current_task()))
                    return bytes(body)
        self._disconnected = True
        raise asyncio.CancelledError

    async def send_json(self, payload: bytes, status: int = 200) -> None:
        """It goes in slices, so that the call lasts until the caller has nearly all of it."""
        length = str(len(payload))
        await self._start(status, {"content-type": "application/json", "content-length": length})
        for start in range(0, len(payload), _SLICE_BYTES):
            end = start + _SLICE_BYTES
            await self._send_or_give_up(payload[start:end], more=end < len(payload))

    async def send_events(self, events: bytes) -> None:
        """The service's own timer ends a call whose reader has stalled."""
        if not self.status:
            await self._start(200, _STREAM_HEADERS)
        await self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def send_last_events(self, events: bytes) -> None:
        await self._send_or_give_up(events, more=False)

    async def abort(self) -> None:
        """Break the connection, which is how a response fails once no error fits into it."""
        self.scope["state"]["abort"]()
        await asyncio.sleep(0)  # uvicorn must learn of it before we return.

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        self.status = status
        headers = {"date": _date(int(time.time())), **headers, **self.response_headers}
        headers |= self._last_headers()
        # A body that has not been asked for may never come, and the next request would pass for it.
        if self._body_is_withheld or status == _TIMED_OUT:
            headers["connection"] = "close"
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def _send_or_give_up(self, body: bytes, *, more: bool) -> None:
        try:
            async with asyncio.timeout(self._stall_seconds):
                await self._send({"type": "http.response.body", "body": body, "more_body": more})
        except TimeoutError:
            message = f"the response was not read for {self._stall_seconds:g} seconds"
            raise CallError(Reason.READER_STALLED, message) from None

    async def _watch(self, task: "asyncio.Task[None] | None") -> None:
        """uvicorn's `send` returns in silence after a disconnect, so only `receive` tells of it."""
        while (await self._receive())["type"] != "http.disconnect":
            pass
        assert task
        self._disconnected = True
        task.cancel()


@lru_cache(maxsize=1)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)
