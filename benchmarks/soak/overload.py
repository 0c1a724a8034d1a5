"""Overload a server twice, without costly requests and with them, and compare."""

import asyncio
import time
from dataclasses import dataclass

import grpc

from benchmarks.soak import costly
from benchmarks.soak.load import TENANT, Load
from benchmarks.soak.report import Checks, spread
from benchmarks.soak.server import SLOTS, Server
from tokenwire.v1.generation_pb2_grpc import GenerationServiceStub
from tools.workspace import say

_CALLERS = 10 * SLOTS
_MEMORY_GROWTH = 0.05
_COSTLY_MEMORY_BYTES = 2**30
_EXTRA_GAP_SECONDS = 0.5
_HEALTH_SECONDS = _REFUSAL_SECONDS = 1


@dataclass
class Run:
    load: Load
    slowest_health: float = 0
    peak_bytes: int = 0


async def run(server: Server, numbers: range, *, with_costly: bool) -> Run:
    async with (
        server.client(TENANT) as client,
        server.client(TENANT) as probe,
        grpc.aio.insecure_channel(
            server.target, [("grpc.use_local_subchannel_pool", 1)]
        ) as channel,
    ):
        stub = GenerationServiceStub(channel) if with_costly else None
        result, started = Run(Load(server, client, stub)), time.monotonic()
        sending = asyncio.create_task(result.load.send(numbers, _CALLERS))
        while not sending.done():
            asked = time.monotonic()
            assert await probe.health()
            result.slowest_health = max(result.slowest_health, time.monotonic() - asked)
            result.peak_bytes = max(result.peak_bytes, await asyncio.to_thread(server.memory))
            await asyncio.wait([sending], timeout=0.2)
        await sending
    print(f"{time.monotonic() - started:.0f} s: {dict(result.load.outcomes)}")
    return result


async def overload(server: Server, requests: int) -> Checks:
    say(f"Warming up with {requests // 2} requests")
    await run(server, range(2 * requests, 2 * requests + requests // 2), with_costly=False)
    warm = server.process.memory_info().rss
    server.cap_bytes = warm + _COSTLY_MEMORY_BYTES
    say(f"Sending {requests} requests from {_CALLERS} callers to {SLOTS} slots")
    plain = await run(server, range(requests), with_costly=False)
    growth = server.process.memory_info().rss / warm - 1
    say("Sending as many again, with one in ten costly or abandoned")
    mixed = await run(server, range(requests, 2 * requests), with_costly=True)

    failures = [name for each in (plain, mixed) for name in each.load.outcomes if "FAILED" in name]
    gap, mixed_gap = plain.load.worst_gap, mixed.load.worst_gap
    health = max(plain.slowest_health, mixed.slowest_health)
    extra_bytes = mixed.peak_bytes - plain.peak_bytes
    peaks = f"{plain.peak_bytes / 1e6:.0f} MB, then {mixed.peak_bytes / 1e6:.0f}"
    at_once, after_work = (
        [seconds for kind in kinds for seconds in mixed.load.refusal_seconds[kind]]
        for kinds in (costly.REFUSED_AT_ONCE, costly.REFUSED_AFTER_WORK)
    )
    # These wait for each other, so that they leave the engine its cores.
    print(f"refusals after work: {spread(after_work)}")
    return {
        f"failed calls: {failures}": not failures,
        f"memory: {warm / 1e6:.0f} MB warm, then {growth:+.1%}": growth <= _MEMORY_GROWTH,
        f"peak memory with child processes: {peaks}": extra_bytes < _COSTLY_MEMORY_BYTES,
        f"worst gap: {gap:.2f} s, then {mixed_gap:.2f}": mixed_gap - gap < _EXTRA_GAP_SECONDS,
        f"slowest health check: {health:.2f} s": health < _HEALTH_SECONDS,
        f"refusals by form: {spread(at_once)}": max(at_once, default=0) < _REFUSAL_SECONDS,
    }
