"""The request that a server gets, and the response as a caller sees it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

# These are llama-server's own defaults.
SAMPLED: Mapping[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
GREEDY: Mapping[str, Any] = {"temperature": 0}


@dataclass(frozen=True)
class Request:
    """A benchmark request. Without a `schema`, the response has exactly `tokens` tokens."""

    prompt: Sequence[int]
    tokens: int
    sampling: Mapping[str, Any] = field(default_factory=lambda: SAMPLED)
    schema: Mapping[str, Any] | None = None
    salt: str = ""  # Tokenwire shares prefixes and n-grams only among equal salts.


# A stream yields the new token ids of each message, or zeros if the server does not tell them.
Stream: TypeAlias = Callable[[Request], AsyncIterator[Sequence[int]]]


@dataclass
class Response:
    """A timed response. `arrivals` holds the time of each message, in seconds since the call."""

    ids: list[int] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)

    async def read(self, stream: Stream, request: Request) -> "Response":
        start = time.perf_counter()
        async for ids in stream(request):
            if ids:
                self.ids += ids
                self.arrivals.append(time.perf_counter() - start)
        if (len(self.ids) == request.tokens) == bool(request.schema) or not self.ids:
            raise RuntimeError(
                f"a response had {len(self.ids)} tokens, with a limit of {request.tokens}"
            )
        return self


async def at_once(stream: Stream, requests: Iterable[Request]) -> list[Response]:
    return await asyncio.gather(*(Response().read(stream, request) for request in requests))
