"""What each API's translation gives to the handlers, and the framing of server-sent events."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import msgspec

from tokenwire_server.api.http.requests import Sources
from tokenwire_server.core.errors import CallError
from tokenwire_server.core.types import Chunk, Delta, FinishReason, Request, Usage

Json: TypeAlias = dict[str, Any]

OUT_OF_ROOM = (FinishReason.MAX_TOKENS, FinishReason.CONTEXT_FULL)
# JSON allows these in a string, but clients that use Python's `splitlines` end a line at each.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}


class Reply(ABC):
    """It writes one answer in an API's shapes, either as events or whole."""

    heartbeat = b": heartbeat\n\n"

    @abstractmethod
    def events(self, chunk: Chunk) -> bytes:
        """Return nothing for a chunk that released nothing, unless it is the first."""

    @abstractmethod
    def last_events(self, usage: Usage) -> bytes: ...

    @abstractmethod
    def error_events(self, error: CallError) -> bytes:
        """End a stream that has begun, so that no client takes it for a whole answer."""

    @abstractmethod
    def whole(self, choices: Sequence[Delta], usage: Usage) -> Json: ...


class Translation(NamedTuple):
    requests: list[Request]  # There is one for each prompt.
    sources: Sources
    reply: Reply
    streams: bool


def event(data: Json) -> bytes:
    payload = msgspec.json.encode(data)
    if not payload.isascii():
        for character, escape in _LINE_BREAKS.items():
            payload = payload.replace(character, escape)
    return b"data: %b\n\n" % payload


def named_event(data: Json) -> bytes:
    return b"event: %b\n%b" % (data["type"].encode(), event(data))


def estimate_mark(usage: Usage) -> Json:
    """Return what an API's `usage` gains if its counts are estimates."""
    return {"estimated": True} if usage.estimated else {}


def new_id(prefix: str) -> str:
    """Frameworks take equal ids for the same message, and a request's id need not be unique."""
    return prefix + secrets.token_hex(12)
