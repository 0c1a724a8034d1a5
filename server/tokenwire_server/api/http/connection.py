"""One HTTP connection: uvicorn's, with the timers and bounds that it lacks.

This file depends on uvicorn's internals, so `pyproject.toml` pins one minor version of it.
"""

import asyncio
import math
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import h11
from starlette.types import ASGIApp
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from tokenwire_server.core.limiter import Holdings
from tokenwire_server.settings import Settings

# A proxy must be the first to close an idle connection, and Google Cloud's waits for 600 seconds.
_IDLE_SECONDS = 620
_MAX_PIPELINED_BYTES = 64 * 2**10


class Connection(H11Protocol):
    """A connection may be closed to make room for another, except while it is pinned.

    The application finds `claim`, `pin`, `abort` and `tls` in the `state` of its scope.
    """

    def __init__(
        self,
        config: Config,
        state: ServerState,
        stall_seconds: float,
        evictable: "Holdings[Connection]",
        sock: socket.socket,
    ) -> None:
        super().__init__(config, state, {"claim": self.claim, "pin": self.pin})
        self._stall_seconds, self._evictable, self._socket = stall_seconds, evictable, sock
        self._tenant: str | None = None  # Strangers together count as one more owner.
        self._pipelined_bytes = 0
        self._timer = self.loop.call_later(stall_seconds, self._cut_if_idle)
        self.opened, self.closed = self.loop.time(), asyncio.Event()
        evictable.add(self, None)

    def claim(self, tenant: str) -> None:
        """Count the connection as this tenant's newest."""
        self._evictable.discard(self)
        self._tenant = tenant
        if not self.closed.is_set():
            self._evictable.add(self, tenant)

    def pin(self) -> None:
        """Keep the connection until its response is complete."""
        self._evictable.discard(self)

    def cut(self) -> None:
        """Close the socket under the transport, which also works during a TLS handshake."""
        self._evictable.discard(self)
        with suppress(OSError):  # It has closed already.
            self._socket.shutdown(socket.SHUT_RDWR)

    def shutdown(self) -> None:
        """Close once the open response has ended."""
        if self in self.connections:
            super().shutdown()
        else:  # It is in its TLS handshake, or has just closed.
            self.cut()

    def release(self) -> None:
        """Note that the socket has closed."""
        self._timer.cancel()
        self._evictable.discard(self)
        self.closed.set()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state |= {"abort": transport.abort, "tls": transport.get_extra_info("ssl_object")}

    def connection_lost(self, exc: Exception | None) -> None:
        self.release()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Past a bound, pipelined requests are dropped, and this response closes the connection."""
        self._pipelined_bytes = self._pipelined_bytes + len(data) if self._is_answering else 0
        if self._pipelined_bytes > _MAX_PIPELINED_BYTES:
            self.cycle.keep_alive = False
        else:
            super().data_received(data)

    def handle_events(self) -> None:
        """uvicorn stops reading at a pipelined request, and would not see the caller leave."""
        super().handle_events()
        if self._is_answering:
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        self.cycle.body.clear()  # A request may be refused with its body unread.
        if self._tenant is not None:
            self.claim(self._tenant)
        self._timer.cancel()
        self._timer = self.loop.call_later(_IDLE_SECONDS + self._stall_seconds, self._cut_if_idle)
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        """A body may turn out malformed as it is being answered. uvicorn would then try to send a
        second response, and log its own failure."""
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        self.transport.close()

    @property
    def _is_answering(self) -> bool:
        """Whether a whole request has arrived, and its response has yet to end."""
        return self.conn.their_state in (h11.DONE, h11._state.MIGHT_SWITCH_PROTOCOL)

    def _cut_if_idle(self) -> None:
        """uvicorn would wait for ever for a request's headers, and for a last response to be read.

        A request that is being answered has timers of its own.
        """
        if self.cycle is None or self.cycle.response_complete:
            self.cut()


def connection_factory(
    app: ASGIApp, settings: Settings, evictable: Holdings[Connection]
) -> Callable[[socket.socket], Connection]:
    config = Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        interface="asgi3",
        workers=1,
        proxy_headers=False,
        log_config=None,
        log_level="error",  # A stranger could fill the disk with its warnings.
        access_log=False,
        timeout_keep_alive=_IDLE_SECONDS,
        limit_connection_max_age=math.ceil(settings.connection_seconds or 0) or None,
    )
    return partial(Connection, config, ServerState(), settings.stall_seconds, evictable)
