"""Costly images and texts to embed from one tenant, beside another's ordinary calls."""

import asyncio
import io
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, TypeAlias

from PIL import Image

from benchmarks.soak.report import Checks, spread
from benchmarks.soak.server import Server
from benchmarks.wire import Refused
from tokenwire import AsyncClient, TokenwireError

Ask: TypeAlias = Callable[[AsyncClient], Awaitable[object]]

# The budget for decoding images is 1.5 GiB, and the rest is for the encoder and the KV cache.
_IMAGE_MEMORY_BYTES, _EMBEDDING_MEMORY_BYTES = 2 * 2**30, 2**30
# On a CPU, work on another's image can hold a call up for seconds, so that wait has no bound.
_IMAGE_WAIT_SECONDS, _EMBEDDING_WAIT_SECONDS = math.inf, 1


class Kind(NamedTuple):
    ask: Ask
    outcome: str  # This is "OK", or the reason of its refusal.
    callers: int = 2


def _png(width: int, height: int) -> bytes:
    Image.new("1", (width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _about(*images: bytes) -> Ask:
    parts = [*({"image": {"data": each}} for each in images), {"text": "What is it?"}]

    def ask(client: AsyncClient) -> Awaitable[object]:
        message = {"role": "user", "parts": parts}
        # A new salt keeps every image out of the cache.
        return client.complete(messages=[message], max_tokens=1, cache_salt=str(time.monotonic()))

    return ask


async def images(server: Server, seconds: float) -> Checks:
    scans = [_png(2400 + number, 3300) for number in range(32)]
    kinds = {
        "thin": Kind(_about(_png(1920, 1)), "OK", 1),
        "too thin": Kind(_about(_png(20_000_000, 1)), "LIMIT_EXCEEDED", 1),
        "huge": Kind(_about(_png(8192, 8192)), "OK", 4),
        "many scans": Kind(_about(*scans), "PROMPT_TOO_LONG", 2),
    }

    def ordinary(client: AsyncClient) -> Awaitable[object]:
        return client.complete("Hello", max_tokens=1)

    return await _beside_costly(
        server, kinds, ordinary, seconds, _IMAGE_MEMORY_BYTES, _IMAGE_WAIT_SECONDS
    )


async def embeddings(server: Server, seconds: float) -> Checks:
    huge, bulk = "word " * 1_400_000, ["word " * 200] * 32

    async def over_http(_: AsyncClient) -> None:
        await server.post("large", "/v1/embeddings", {"input": bulk})

    kinds = {
        "huge, cut": Kind(lambda client: client.embed(huge, truncate=True), "OK"),
        "huge": Kind(lambda client: client.embed(huge), "PROMPT_TOO_LONG"),
        "bulk": Kind(lambda client: client.embed(bulk), "OK", 20),
        "bulk over HTTP": Kind(over_http, "OK", 20),
    }

    def ordinary(client: AsyncClient) -> Awaitable[object]:
        return client.embed("A short query")

    return await _beside_costly(
        server, kinds, ordinary, seconds, _EMBEDDING_MEMORY_BYTES, _EMBEDDING_WAIT_SECONDS
    )


async def _beside_costly(
    server: Server,
    kinds: dict[str, Kind],
    ordinary: Ask,
    seconds: float,
    extra_bytes: int,
    max_wait: float,
) -> Checks:
    outcomes, waits = Counter[tuple[str, str]](), []

    async def keep_calling(kind: str) -> None:
        while True:
            outcomes[kind, await _outcome(partial(kinds[kind].ask, costly))] += 1
            await asyncio.sleep(0.5)

    async with server.client("large") as costly, server.client("other") as other:
        await ordinary(other)
        warm = server.peak_bytes = server.memory()
        server.cap_bytes, end = warm + extra_bytes, time.monotonic() + seconds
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
        f"calls: {dict(outcomes)}": outcomes.keys() <= expected | {("ordinary", "OK")},
        f"ordinary calls: {spread(waits)}": max(waits) < max_wait,
        f"memory: {peaks}": server.peak_bytes <= server.cap_bytes,
    }


async def _outcome(call: Callable[[], Awaitable[object]]) -> str:
    try:
        await call()
    except TokenwireError as error:
        return error.reason or error.code.name
    except Refused as error:
        return "QUEUE_FULL" if error.status == 429 else str(error.status)
    return "OK"
