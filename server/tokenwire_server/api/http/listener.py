"""Serve an ASGI application on the server's own event loop, behind our sockets and our TLS.

uvicorn's `Server` would take the signals, wake ten times a second, and keep one certificate for
all of its life. asyncio's would accept connections until the process has no file left.
"""

import asyncio
import errno
import logging
import os
import socket
import ssl
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from starlette.types import ASGIApp

from tokenwire_server.api import sockets
from tokenwire_server.api.http.connection import Connection, connection_factory
from tokenwire_server.core.addresses import open_port, resolve
from tokenwire_server.core.limiter import Holdings
from tokenwire_server.settings import Settings

log = logging.getLogger(__name__)

_BACKLOG = 4096
_MAX_EVICTABLE = 4096  # This bounds the memory of idle connections where files are plenty.
_GRACE_SECONDS = 0.5  # A new connection has this long to send its request before it can be evicted.
_POLL_SECONDS = 0.05
_RETRY_SECONDS = 1


class Listener:
    def __init__(self, app: ASGIApp, settings: Settings, max_connections: int) -> None:
        self._settings, self._max_connections = settings, max_connections
        self._evictable = Holdings[Connection]()
        self._new_connection = connection_factory(app, settings, self._evictable)
        self._open: dict[Connection, asyncio.Task[None]] = {}
        self._sockets = ExitStack()
        self._accepting: list[asyncio.Task[None]] = []

    def listen(
        self, flag: str, addresses: Iterable[str], tls: ssl.SSLContext | None = None
    ) -> list[str]:
        """Return the URLs as bound, which tell what port 0 became."""
        urls: list[str] = []
        opened: dict[socket.socket, ssl.SSLContext | None] = {}
        with self._sockets:  # If one address fails, the others close again.
            for address in addresses:
                with sockets.opening(flag, address):
                    if address.startswith("unix:"):
                        opened[self._open_file(address)] = None
                        urls.append(address)
                        continue
                    ports = self._open_ports(flag, address)
                opened |= dict.fromkeys(ports, tls)
                host, port = address.rpartition(":")[0], ports[0].getsockname()[1]
                urls.append(f"{'https' if tls else 'http'}://{host}:{port}")
            self._sockets = self._sockets.pop_all()
        for each, context in opened.items():
            each.listen(_BACKLOG)
            each.setblocking(False)
            self._accepting.append(asyncio.create_task(self._accept(each, context)))
        return urls

    async def failure(self) -> None:
        """Raise the error that keeps the listener from accepting, if there ever is one."""
        await asyncio.gather(*self._accepting)

    async def stop(self, grace: float) -> None:
        """Give open responses `grace` seconds to go out, and then break their connections."""
        for task in self._accepting:
            task.cancel()
        await asyncio.wait(self._accepting)
        self._sockets.close()
        for connection in self._open:
            connection.shutdown()
        await self._until_closed(grace)
        for connection in self._open:
            connection.cut()
        await self._until_closed(_POLL_SECONDS)

    async def _until_closed(self, seconds: float) -> None:
        if self._open:
            await asyncio.wait(self._open.values(), timeout=seconds)

    async def _accept(self, listening: socket.socket, tls: ssl.SSLContext | None) -> None:
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(listening)
            except ConnectionAbortedError:
                continue
            except OSError as error:
                log.warning("cannot accept a connection: %s", error.strerror)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            with ExitStack() as if_stopped:
                if_stopped.enter_context(sock)
                await self._make_room()
                if_stopped.pop_all()
            connection = self._new_connection(sock)
            self._open[connection] = asyncio.create_task(self._serve(connection, sock, tls))

    async def _make_room(self) -> None:
        """Evict a connection at a limit. While none may go, new ones wait in the backlog."""
        while len(self._open) >= self._max_connections or self._evictable.total >= _MAX_EVICTABLE:
            oldest = self._evictable.next_to_evict() if self._evictable.total else None
            if oldest and oldest.loop.time() > oldest.opened + _GRACE_SECONDS:
                oldest.cut()
                await asyncio.wait([self._open[oldest]], timeout=_POLL_SECONDS)
            else:
                await asyncio.sleep(_POLL_SECONDS)

    async def _serve(
        self, connection: Connection, sock: socket.socket, tls: ssl.SSLContext | None
    ) -> None:
        try:
            with suppress(OSError):  # The TLS handshake has failed.
                await connection.loop.connect_accepted_socket(lambda: connection, sock, ssl=tls)
                await connection.closed.wait()
        finally:
            connection.release()
            del self._open[connection]

    def _open_file(self, address: str) -> socket.socket:
        listening = self._sockets.enter_context(socket.socket(socket.AF_UNIX))
        with sockets.socket_file(address, sockets.socket_mode(self._settings)) as path:
            listening.bind(path)
            listening.listen()  # Otherwise the same path, given twice, would pass for stale.
        self._sockets.callback(_remove, os.path.abspath(path))
        return listening

    def _open_ports(self, flag: str, address: str) -> list[socket.socket]:
        """Listen on the same port at each address of the name that this host has."""
        ports: list[socket.socket] = []
        for family, (host, port, *rest) in dict.fromkeys(resolve(flag, address)):
            port = ports[0].getsockname()[1] if ports else port
            try:
                listening = self._sockets.enter_context(open_port(family, (host, port, *rest)))
            except OSError as error:
                if (failure := error).errno == errno.EADDRINUSE:
                    raise
                continue
            # Connections inherit it. Without it, a token would wait for the last one's ACK.
            listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            ports.append(listening)
        if not ports:
            raise failure
        return ports


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
