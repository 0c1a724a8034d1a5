"""Tenants that compete for one server, over gRPC and over HTTP."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import TypeAlias

from benchmarks.soak.report import Checks, spread
from benchmarks.soak.server import SHARES, SLOTS, Server
from benchmarks.wire import Refused
from tokenwire import TokenwireError

# A stream takes a prompt and a length, and yields the number of the answer's tokens so far.
Stream: TypeAlias = Callable[[str, int], AsyncGenerator[int, None]]

_LONG_ANSWER = 400
_WARM_SECONDS, _RETRY_SECONDS = 4, 1
_START_SECONDS = 1
_SHARE_ERROR = 0.1


class QueueFull(Exception):
    pass


@asynccontextmanager
async def over_grpc(server: Server, tenant: str) -> AsyncIterator[Stream]:
    async def stream(prompt: str, length: int) -> AsyncGenerator[int, None]:
        answer = client.generate(prompt, max_tokens=length, suppress_eos=True, priority=1000)
        try:
            async with aclosing(answer) as chunks:
                async for chunk in chunks:
                    yield chunk.usage.completion_tokens
        except TokenwireError as error:
            raise QueueFull if error.reason == "QUEUE_FULL" else error from None

    async with server.client(tenant) as client:
        yield stream


@asynccontextmanager
async def over_http(server: Server, tenant: str) -> AsyncIterator[Stream]:
    async def stream(prompt: str, length: int) -> AsyncGenerator[int, None]:
        body = {"prompt": prompt, "max_tokens": length, "ignore_eos": True, "priority": -1000}
        usage = {"include_usage": True, "continuous_usage_stats": True}
        body |= {"stream": True, "stream_options": usage}
        try:
            async with server.http(tenant) as connection:
                async for event in connection.http_events("POST /v1/completions", body):
                    if "error" in event:
                        is_full = event["error"]["code"] == "rate_limit_exceeded"
                        raise QueueFull if is_full else RuntimeError(event["error"])
                    yield event["usage"]["completion_tokens"]
        except Refused as error:
            raise QueueFull if error.status == 429 else error from None

    yield stream


PROTOCOLS = {"gRPC": over_grpc, "HTTP": over_http}


class Flood:
    """Ten callers for each slot, who ask for long answers and come back when they are refused."""

    def __init__(self, stream: Stream) -> None:
        self.tokens, self.lengths = 0, Counter[int]()
        self._stream, self._numbers = stream, itertools.count()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as callers:
            for _ in range(10 * SLOTS):
                callers.create_task(self._keep_calling())

    async def _keep_calling(self) -> None:
        for number in self._numbers:
            so_far = 0
            try:
                async with aclosing(self._stream(f"Story {number}:", _LONG_ANSWER)) as counts:
                    async for count in counts:
                        self.tokens, so_far = self.tokens + count - so_far, count
            except QueueFull:
                if not so_far:
                    await asyncio.sleep(_RETRY_SECONDS * (1 + number % 10))
                    continue
            self.lengths[so_far] += 1


@asynccontextmanager
async def flooding(server: Server, protocol: str, tenant: str) -> AsyncIterator[Flood]:
    async with PROTOCOLS[protocol](server, tenant) as stream, asyncio.TaskGroup() as group:
        running = group.create_task((flood := Flood(stream)).run())
        yield flood
        running.cancel()


async def beside_a_flood(server: Server, protocol: str, seconds: float) -> Checks:
    waits, refused, before = [], 0, server.metric("preemptions_total")
    async with (
        flooding(server, protocol, "large") as flood,
        PROTOCOLS[protocol](server, "other") as stream,
    ):
        await asyncio.sleep(_WARM_SECONDS)
        end = time.monotonic() + seconds
        while (sent := time.monotonic()) < end:
            try:
                times = [time.monotonic() async for count in stream(f"At {sent}:", 8) if count]
                waits.append(times[0] - sent)
            except QueueFull:
                refused += 1
            await asyncio.sleep(0.2)
        while not flood.lengths:  # On a slow machine, no answer may have ended yet.
            await asyncio.sleep(0.2)
    preempted, is_whole = (
        server.metric("preemptions_total") - before,
        [*flood.lengths] == [_LONG_ANSWER],
    )
    return {
        f"{protocol}, calls refused beside a flood: {refused}": not refused,
        f"{protocol}, their first tokens: {spread(waits)}": max(waits) < _START_SECONDS,
        f"{protocol}, lengths after {preempted:.0f} preemptions: {dict(flood.lengths)}": is_whole,
    }


async def two_floods(server: Server, protocol: str, seconds: float) -> Checks:
    async with flooding(server, protocol, "small") as small:
        await asyncio.sleep(_WARM_SECONDS)
        async with flooding(server, protocol, "large") as large:
            await asyncio.sleep(_WARM_SECONDS)
            small.tokens = large.tokens = 0
            await asyncio.sleep(seconds)
            ratio, wanted = large.tokens / small.tokens, SHARES["large"] / SHARES["small"]
            rate = (small.tokens + large.tokens) / seconds
    line = (
        f"{protocol}, tokens for shares of {wanted:g} to 1: {ratio:.2f} to 1, {rate:.0f} a second"
    )
    return {line: abs(ratio / wanted - 1) <= _SHARE_ERROR}
