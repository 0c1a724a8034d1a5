"""Bare-socket clients for HTTP/1.1 and gRPC.

The load generator shares its cores with the server. A client library costs several hundred
microseconds a message there, and a different amount for each protocol.
"""

import asyncio
import itertools
import json
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any

import msgspec

HOST = "127.0.0.1"

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GO_AWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_INITIAL_WINDOW_SIZE = 4  # This is a setting's number.
_FIRST_WINDOW, _WIDE_WINDOW = 2**16 - 1, 2**30
_MAX_FRAME = 2**14
_MAX_LINE_BYTES = 2**22  # llama-server's last event repeats the whole prompt.


class Refused(RuntimeError):
    def __init__(self, request: str, head: bytes) -> None:
        super().__init__(f"{request} was refused:\n{head.decode()}")
        self.status = int(head.split()[1])


class Connection:
    """One socket, which carries one call at a time in one protocol."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._stream_ids = itertools.count(1, 2)
        self._window = self._stream_window = _FIRST_WINDOW  # The server takes this many bytes.
        self.http_headers: dict[str, str] = {}

    async def http_lines(self, request: str, body: object) -> AsyncIterator[bytes]:
        """Yield the lines of any response, and have the server close the connection."""
        self._writer.write(_http_request(request, body, {"Connection": "close"}))
        async for line in self._reader:
            yield line

    async def http_json(self, request: str, body: object) -> Any:
        head = (await self._http_head(request, body)).lower()
        length = int(head.partition(b"content-length:")[2].split()[0])
        return msgspec.json.decode(await self._reader.readexactly(length))

    async def _http_head(self, request: str, body: object) -> bytes:
        self._writer.write(_http_request(request, body, self.http_headers))
        head = await self._reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200 "):
            raise Refused(request, head)
        return head

    async def http_events(self, request: str, body: object) -> AsyncIterator[Any]:
        """Yield the JSON of each server-sent event of a chunked response."""
        reader, pending = self._reader, b""
        await self._http_head(request, body)
        while size := int(await reader.readline(), 16):
            *events, pending = (pending + (await reader.readexactly(size + 2))[:-2]).split(b"\n\n")
            for event in events:
                if event.startswith(b"data: {"):
                    yield msgspec.json.decode(event[6:])
        await reader.readline()

    async def grpc_messages(self, method: str, request: bytes) -> AsyncIterator[bytes]:
        """Yield the messages of one server-streaming call.

        The status is not read, so the caller must count the tokens.
        """
        reader, stream, pending = self._reader, next(self._stream_ids), b""
        body = struct.pack(">BI", 0, len(request)) + request
        frames, sent, granted = [_preface() if stream == 1 else b"", _headers(stream, method)], 0, 0
        while True:
            while (size := min(len(body) - sent, self._room(granted - sent))) > 0:
                ends = _END_STREAM * (sent + size == len(body))
                frames.append(_frame(_DATA, ends, stream, body[sent : sent + size]))
                sent, self._window = sent + size, self._window - size
            if frames:
                self._writer.write(b"".join(frames))
                frames.clear()
            head = await reader.readexactly(9)
            kind, flags, payload = (
                head[3],
                head[4],
                await reader.readexactly(int.from_bytes(head[:3])),
            )
            if kind == _DATA:
                pending += payload
                while len(pending) >= (end := 5 + int.from_bytes(pending[1:5])):
                    yield pending[5:end]
                    pending = pending[end:]
            elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                frames.append(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
                settings = dict(struct.iter_unpack(">HI", payload if kind == _SETTINGS else b""))
                self._stream_window = settings.get(_INITIAL_WINDOW_SIZE, self._stream_window)
            elif kind == _WINDOW_UPDATE:
                target, more = int.from_bytes(head[5:]), int.from_bytes(payload)
                self._window += more * (not target)
                granted += more * (target == stream)
            elif kind == _GO_AWAY or (kind == _HEADERS and flags & _END_STREAM):
                return
            elif kind == _RESET and int.from_bytes(head[5:]) == stream:
                return  # Any other reset follows the end of an earlier call.

    def _room(self, stream_credit: int) -> int:
        return min(self._window, self._stream_window + stream_credit, _MAX_FRAME)


@asynccontextmanager
async def connect(port: int) -> AsyncIterator[Connection]:
    reader, writer = await asyncio.open_connection(HOST, port, limit=_MAX_LINE_BYTES)
    with closing(writer):
        yield Connection(reader, writer)


async def http_lines(port: int, request: str, body: object = None) -> AsyncIterator[bytes]:
    """Yield the lines of the response to `request`, such as `GET /health`."""
    async with connect(port) as connection:
        async for line in connection.http_lines(request, body):
            yield line


async def grpc_messages(port: int, method: str, request: bytes) -> AsyncIterator[bytes]:
    async with connect(port) as connection:
        async for message in connection.grpc_messages(method, request):
            yield message


def _http_request(request: str, body: object, more_headers: dict[str, str]) -> bytes:
    payload = json.dumps(body) if body else ""
    headers = {
        "Host": HOST,
        "Content-Type": "application/json",
        "Content-Length": len(payload),
        **more_headers,
    }
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{request} HTTP/1.1\r\n{head}\r\n{payload}".encode()


def _headers(stream: int, method: str) -> bytes:
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": method,
        ":authority": HOST,
        "content-type": "application/grpc",
        "te": "trailers",
    }
    # The headers take HPACK's plainest form: literal names and values, each under 127 bytes.
    block = "".join(f"\0{len(k):c}{k}{len(v):c}{v}" for k, v in headers.items()).encode()
    return _frame(_HEADERS, _END_HEADERS, stream, block)


def _preface() -> bytes:
    return (
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
        + _frame(_SETTINGS, 0, 0, struct.pack(">HI", _INITIAL_WINDOW_SIZE, _WIDE_WINDOW))
        + _frame(_WINDOW_UPDATE, 0, 0, _WIDE_WINDOW.to_bytes(4))
    )


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload
