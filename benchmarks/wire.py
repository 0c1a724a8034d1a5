"""Bare-socket clients for HTTP/1.1 and gRPC.

The load generator shares its cores with the server. A client library costs several hundred
microseconds a message there, and a different amount for each protocol.
"""

import asyncio
import json
import struct
from collections.abc import AsyncIterator
from contextlib import closing

HOST = "127.0.0.1"

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GO_AWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_WIDE_WINDOW = 2**30
_MAX_FRAME = 2**14


async def http_lines(port: int, request: str, body: object = None) -> AsyncIterator[bytes]:
    """Yield the lines of the response to `request`, such as `GET /health`."""
    reader, writer = await asyncio.open_connection(HOST, port)
    payload = json.dumps(body) if body else ""
    headers = {
        "Host": HOST,
        "Content-Type": "application/json",
        "Content-Length": len(payload),
        "Connection": "close",
    }
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with closing(writer):
        writer.write(f"{request} HTTP/1.1\r\n{head}\r\n{payload}".encode())
        async for line in reader:
            yield line


async def grpc_messages(port: int, method: str, request: bytes) -> AsyncIterator[bytes]:
    """Yield the messages of one server-streaming call.

    The status is not read, so the caller must count the tokens.
    """
    reader, writer = await asyncio.open_connection(HOST, port)
    with closing(writer):
        writer.write(_opening(method, request))
        pending = b""
        while True:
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
                writer.write(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
            elif kind in (_RESET, _GO_AWAY) or (kind == _HEADERS and flags & _END_STREAM):
                return


def _opening(method: str, request: bytes) -> bytes:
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
    body = struct.pack(">BI", 0, len(request)) + request
    return b"".join(
        [
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
            _frame(_SETTINGS, 0, 0, struct.pack(">HI", 4, _WIDE_WINDOW)),
            _frame(_WINDOW_UPDATE, 0, 0, _WIDE_WINDOW.to_bytes(4)),
            _frame(_HEADERS, _END_HEADERS, 1, block),
            *(
                _frame(_DATA, 0, 1, body[i : i + _MAX_FRAME])
                for i in range(0, len(body), _MAX_FRAME)
            ),
            _frame(_DATA, _END_STREAM, 1, b""),
        ]
    )


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload
