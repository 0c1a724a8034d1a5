"""The HTTP port for scrapes and probes. The library's own server gives anyone a thread for good."""

import asyncio
import io
import logging
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException, parse_headers

from prometheus_client import CollectorRegistry, make_wsgi_app

from tokenwire_server.core.addresses import open_port, resolve
from tokenwire_server.core.errors import StartupError
from tokenwire_server.core.limiter import EvictingLimiter

log = logging.getLogger(__name__)

_CONNECTIONS = 128
_CONNECTION_SECONDS = 10
_REQUEST_BYTES = 16 * 2**10


class MetricsPort:
    """It has an event loop of its own, so that no scrape waits in line with the streams."""

    def __init__(
        self, address: str, registry: CollectorRegistry, is_ready: Callable[[], bool]
    ) -> None:
        self._metrics, self._is_ready = make_wsgi_app(registry), is_ready
        self._connections = EvictingLimiter(_CONNECTIONS, timeout=_CONNECTION_SECONDS)
        self._loop, self._closed = asyncio.new_event_loop(), asyncio.Event()
        listener = _listen(address)
        host, port = address.rpartition(":")[0], listener.getsockname()[1]
        log.info("metrics on http://%s:%d/metrics", host, port)
        self._thread = threading.Thread(target=self._run, args=[listener], daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_server(self._exchange, sock=listener, limit=_REQUEST_BYTES)
        await self._closed.wait()
        server.close()

    async def _exchange(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Python 3.11 logs a traceback for a connection whose task ends as cancelled.
        with suppress(OSError, EOFError, asyncio.CancelledError):
            async with self._connections.slot():
                try:
                    writer.write(self._answer(await reader.readuntil(b"\r\n\r\n")))
                except (asyncio.LimitOverrunError, HTTPException, ValueError):
                    writer.write(_head("400 Bad Request", []))
                writer.close()
                await writer.wait_closed()
                return
        writer.transport.abort()

    def _answer(self, request: bytes) -> bytes:
        lines = io.BytesIO(request)
        method, target, _ = lines.readline().decode("latin-1").split()
        path, _, query = target.partition("?")
        if path.rstrip("/") == "/health":
            return _head("200 OK" if self._is_ready() else "503 Service Unavailable", [])
        headers = parse_headers(lines)
        environ = {
            "REQUEST_METHOD": method,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "HTTP_ACCEPT": ",".join(headers.get_all("Accept", ())),
            "HTTP_ACCEPT_ENCODING": ",".join(headers.get_all("Accept-Encoding", ())),
        }
        started: list[tuple[str, list[tuple[str, str]]]] = []
        body = b"".join(self._metrics(environ, lambda *response: started.append(response)))
        return _head(*started[0], len(body)) + body


def _head(status: str, headers: list[tuple[str, str]], length: int = 0) -> bytes:
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers)
    return f"HTTP/1.0 {status}\r\n{fields}Content-Length: {length}\r\n\r\n".encode()


def _listen(address: str) -> socket.socket:
    try:
        return open_port(*resolve("--metrics-listen", address)[0])
    except OSError as error:
        cause = f"{error.strerror}; change --metrics-listen"
        raise StartupError(f"cannot listen on {address}: {cause}") from error
