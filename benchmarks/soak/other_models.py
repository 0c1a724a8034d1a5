"""Costly images and texts to embed from one tenant, beside another's ordinary calls."""

import asyncio
import io
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import NamedTuple, TypeAlias

from PIL import Image

from benchmarks.soak.report import Checks, spread
from benchmarks.soak.server import Server
from benchmarks.wire import Refused
from tokenwire import AsyncClient, TokenwireError

Ask: TypeAlias = Callable[[AsyncClient], Awaitable[object]]

_COSTLY_MEMORY_BYTES = 2**30
_START_SECONDS = 1


class Kind(NamedTuple):
    ask: Ask
    outcome: str  # This is "OK", or the reason of its refusal.
    callers: int = 2


@cache
def _png(width: int, height: int, shade: int = 0) -> bytes:
    Image.new("RGB", (width, height), (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _about(*images: bytes) -> Ask:
    parts = [*({"image": {"data": each}} for each in images), {"text": "What is it?"}]

    def ask(client: AsyncClient) -> Awaitable[object]:
        message = {"role": "user", "parts": parts}
        # A new salt keeps every image out of the cache.
        return client.complete(messages=[message], max_tokens=1, cache_salt=str(time.monotonic()))

    return ask


def image_kinds() -> dict[str, Kind]:
    return {
        "thin": Kind(_about(_png(1920, 1)), "OK"),
        "huge": Kind(_about(*(_png(8192, 8192, shade) for shade in range(4))), "OK"),
        "many scans": Kind(_about(*(_png(2400 + n, 3300) for n in range(32))), "PROMPT_TOO_LONG"),
    }


def embedding_kinds(server: Server) -> dict[str, Kind]:
    huge, bulk = "word " * 1_400_000, ["word " * 200] * 256

    async def over_http(_: AsyncClient) -> None:
        try:
            await server.post("large", "/v1/embeddings", {"input": bulk})
        except Refused as error:
            if error.status != 429:
                raise
            await asyncio.sleep(0.5)

    return {
        "huge, cut": Kind(lambda client: client.embed(huge, truncate=True), "OK"),
        "huge": Kind(lambda client: client.embed(huge), "PROMPT_TOO_LONG"),
        "bulk": Kind(lambda client: client.embed(bulk), "OK", 20),
        "bulk over HTTP": Kind(over_http, "OK", 20),
    }


async def beside_costly(
    server: Server, name: str, kinds: dict[str, Kind], ordinary: Ask, seconds: float
) -> Checks:
    outcomes, waits = Counter[tuple[str, str]](), []

    async def keep_calling(kind: str) -> None:
        while True:
            outcomes[kind, await _outcome(partial(kinds[kind].ask, costly))] += 1
            await asyncio.sleep(0.5)

    async with server.client("large") as costly, server.client("other") as other:
        await ordinary(other)
        warm = server.peak_bytes = server.memory()
        server.cap_bytes, end = warm + _COSTLY_MEMORY_BYTES, time.monotonic() + seconds
        async with asyncio.TaskGroup() as group:
            names = [kind for kind in kinds for _ in range(kinds[kind].callers)]
            callers = [group.create_task(keep_calling(kind)) for kind in names]
            while (sent := time.monotonic()) < end:
                outcomes["ordinary", await _outcome(partial(ordinary, other))] += 1
                waits.append(time.monotonic() - sent)
                await asyncio.sleep(0.2)
            for caller in callers:
                caller.cancel()
    expected = {
        (name, each) for name, kind in kinds.items() for each in (kind.outcome, "QUEUE_FULL")
    }
    peaks = f"{warm / 1e6:.0f} MB warm, and {server.peak_bytes / 1e6:.0f} at the peak"
    return {
        f"{name}, calls: {dict(outcomes)}": outcomes.keys() <= expected | {("ordinary", "OK")},
        f"{name}, ordinary calls: {spread(waits)}": max(waits) < _START_SECONDS,
        f"{name}, memory: {peaks}": server.peak_bytes <= server.cap_bytes,
    }


async def _outcome(call: Callable[[], Awaitable[object]]) -> str:
    try:
        await call()
    except TokenwireError as error:
        return error.reason or error.code.name
    return "OK"
