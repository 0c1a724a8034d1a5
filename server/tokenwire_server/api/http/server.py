"""Run uvicorn's connections on the server's own event loop, behind our sockets and our TLS.

uvicorn's `Server` is not used. It takes the signals, wakes ten times a second, and has one
certificate for all of its sockets and for all of its life.
"""

import asyncio
import errno
import logging
import math
import os
import socket
import ssl
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

import h11
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from tokenwire_server.api import sockets
from tokenwire_server.api.http.access import Access
from tokenwire_server.api.http.app import App
from tokenwire_server.core.addresses import open_port, resolve
from tokenwire_server.security.guards import Guards
from tokenwire_server.security.rotation import Rotating
from tokenwire_server.security.tls import Certificate
from tokenwire_server.service.service import Service
from tokenwire_server.settings import Settings
from tokenwire_server.telemetry.reporter import Telemetry

log = logging.getLogger(__name__)

_FLAG = "--http-listen"
# A proxy must be the first to close an idle connection, and Google Cloud's waits for 600 seconds.
_IDLE_SECONDS = 620
_BACKLOG = 4096


class HttpServer:
    def __init__(self, settings: Settings, app: App, guards: Guards) -> None:
        self._settings, self._state, self._listening = settings, ServerState(), ExitStack()
        self._tls = _RotatingContext.of(guards.certificate) if guards.certificate else None
        config = Config(
            app.asgi,
            http=_Connection,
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
        self._connection = partial(_Connection, config, self._state, settings.stall_seconds)

    @classmethod
    async def start(
        cls, settings: Settings, service: Service, telemetry: Telemetry, guards: Guards
    ) -> Self:
        access = Access(guards.tokens, settings.cors_origin)
        server = cls(settings, App(service, telemetry, access, settings.stall_seconds), guards)
        with server._listening:  # If one address fails, the others close again.
            urls = [await server._listen(address) for address in settings.http_listen]
            server._listening = server._listening.pop_all()
        log.info("HTTP on %s", ", ".join(urls))
        return server

    async def stop(self, grace: float) -> None:
        """Give open responses `grace` seconds to go out, and then break their connections."""
        self._listening.close()
        connections = [each for each in self._state.connections if isinstance(each, _Connection)]
        for connection in connections:
            connection.shutdown()
        if connections:
            await asyncio.wait([each.closed for each in connections], timeout=grace)
        for connection in connections:
            connection.transport.abort()
        await asyncio.sleep(0)  # Their sockets close in the loop's next pass.

    async def _listen(self, address: str) -> str:
        """Return the address as bound, which tells what port 0 became."""
        with sockets.opening(_FLAG, address):
            if address.startswith("unix:"):
                await self._accept(self._open_file(address), None)
                return address
            for listener in self._open_ports(address):
                await self._accept(listener, self._tls)
        bound = f"{address.rpartition(':')[0]}:{listener.getsockname()[1]}"
        sockets.warn_if_unguarded(_FLAG, bound, self._settings)
        return f"{'https' if self._tls else 'http'}://{bound}"

    def _open_file(self, address: str) -> socket.socket:
        listener = self._listening.enter_context(socket.socket(socket.AF_UNIX))
        with sockets.socket_file(address, sockets.socket_mode(self._settings)) as path:
            listener.bind(path)
        self._listening.callback(_remove, os.path.abspath(path))
        return listener

    def _open_ports(self, address: str) -> list[socket.socket]:
        """Listen on the same port at each address of the name that this host has."""
        listeners: list[socket.socket] = []
        for family, (host, port, *rest) in dict.fromkeys(resolve(_FLAG, address)):
            port = listeners[0].getsockname()[1] if listeners else port
            try:
                listener = self._listening.enter_context(open_port(family, (host, port, *rest)))
            except OSError as error:
                if (failure := error).errno == errno.EADDRINUSE:
                    raise
                continue
            # Connections inherit it. Without it, a token would wait for the last one's ACK.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            listeners.append(listener)
        if not listeners:
            raise failure
        return listeners

    async def _accept(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        server = await asyncio.get_running_loop().create_server(
            self._connection,
            sock=listener,
            backlog=_BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=self._settings.stall_seconds if tls else None,
        )
        self._listening.callback(server.close)


class _Connection(H11Protocol):
    """uvicorn would wait for ever for a request's headers, and for a last response to be read."""

    def __init__(self, config: Config, state: ServerState, stall_seconds: float) -> None:
        super().__init__(config, state, {})
        self.closed = self.loop.create_future()
        self._stall_seconds = stall_seconds

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state["abort"] = transport.abort
        self._timer = self.loop.call_later(self._stall_seconds, self._abort_if_idle)

    def on_response_complete(self) -> None:
        self._timer.cancel()
        seconds = _IDLE_SECONDS + self._stall_seconds
        self._timer = self.loop.call_later(seconds, self._abort_if_idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.closed.set_result(None)
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        """A body may turn out malformed as it is being answered. uvicorn would then try to send a
        second response, and log its own failure."""
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        self.transport.close()

    def _abort_if_idle(self) -> None:
        """A request that is being answered has timers of its own."""
        if self.cycle is None or self.cycle.response_complete:
            self.transport.abort()


class _RotatingContext(ssl.SSLContext):
    """Each handshake uses the certificate and the authorities that the files hold at the time."""

    _files: Rotating[Certificate]

    @classmethod
    def of(cls, files: Rotating[Certificate]) -> Self:
        context = cls(ssl.PROTOCOL_TLS_SERVER)
        context._files = files
        return context

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self._files.current().context.wrap_bio(*arguments, **options)


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
