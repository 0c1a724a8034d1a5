"""Overload a server twice, without costly requests and with them, and compare."""

import argparse
import asyncio
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil

from benchmarks.soak import costly
from benchmarks.soak.load import Load
from tokenwire import AsyncClient
from tokenwire.v1.generation_pb2_grpc import GenerationServiceStub
from tools.artifacts import gguf_model
from tools.workspace import say

_SLOTS = 16
_CALLERS = 10 * _SLOTS
_MEMORY_GROWTH = 0.05
_COSTLY_MEMORY_BYTES = 2**30
_EXTRA_GAP_SECONDS = 0.5
_HEALTH_SECONDS = _REFUSAL_SECONDS = 1


@dataclass
class Run:
    load: Load
    slowest_health: float = 0
    peak_bytes: int = 0


async def run(server: psutil.Process, target: str, numbers: range, *, with_costly: bool) -> Run:
    own_connection = [("grpc.use_local_subchannel_pool", 1)]
    async with (
        AsyncClient(target) as client,
        AsyncClient(target, options=own_connection) as probe,
        grpc.aio.insecure_channel(target, own_connection) as channel,
    ):
        stub = GenerationServiceStub(channel) if with_costly else None
        result, started = Run(Load(client, stub)), time.monotonic()
        sending = asyncio.create_task(result.load.send(numbers, _CALLERS))
        while not sending.done():
            asked = time.monotonic()
            assert await probe.health()
            result.slowest_health = max(result.slowest_health, time.monotonic() - asked)
            result.peak_bytes = max(result.peak_bytes, await asyncio.to_thread(_memory, server))
            await asyncio.wait([sending], timeout=0.2)
        await sending
    print(f"{time.monotonic() - started:.0f} s: {dict(result.load.outcomes)}")
    return result


async def soak(server: psutil.Process, target: str, metrics_url: str, requests: int) -> bool:
    say(f"Warming up with {requests // 10} requests")
    await run(server, target, range(2 * requests, 2 * requests + requests // 10), with_costly=False)
    warm = server.memory_info().rss
    say(f"Sending {requests} requests from {_CALLERS} callers to {_SLOTS} slots")
    plain = await run(server, target, range(requests), with_costly=False)
    growth = server.memory_info().rss / warm - 1
    say("Sending as many again, with one in ten costly or abandoned")
    mixed = await run(server, target, range(requests, 2 * requests), with_costly=True)
    await asyncio.sleep(2)  # Let the last cancellations arrive and the gauges follow.

    failures = [name for each in (plain, mixed) for name in each.load.outcomes if "FAILED" in name]
    gap, mixed_gap, refusals = (
        plain.load.worst_gap,
        mixed.load.worst_gap,
        mixed.load.refusal_seconds,
    )
    health = max(plain.slowest_health, mixed.slowest_health)
    extra_bytes, held = mixed.peak_bytes - plain.peak_bytes, _still_held(metrics_url)
    peaks = f"{plain.peak_bytes / 1e6:.0f} MB, then {mixed.peak_bytes / 1e6:.0f}"
    at_once, after_work = (
        [seconds for kind in kinds for seconds in refusals[kind]] or [0.0]
        for kinds in (costly.REFUSED_AT_ONCE, costly.REFUSED_AFTER_WORK)
    )
    checks = {
        f"failed calls: {failures}": not failures,
        f"memory: {warm / 1e6:.0f} MB warm, then {growth:+.1%}": growth <= _MEMORY_GROWTH,
        f"peak memory with child processes: {peaks}": extra_bytes < _COSTLY_MEMORY_BYTES,
        f"worst gap: {gap:.2f} s, then {mixed_gap:.2f}": mixed_gap - gap < _EXTRA_GAP_SECONDS,
        f"slowest health check: {health:.2f} s": health < _HEALTH_SECONDS,
        f"refusals by form: {_spread(at_once)}": max(at_once) < _REFUSAL_SECONDS,
        f"still held: {held}": [*held.values()] == [0] * 3,
    }
    for line, passed in checks.items():
        print("ok    " if passed else "MISSED", line)
    # These wait for each other, so that they leave the engine its cores.
    print("      ", f"refusals after work: {_spread(after_work)}")
    return all(checks.values())


def _spread(seconds: list[float]) -> str:
    return (
        f"{len(seconds)}, median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s"
    )


def _memory(server: psutil.Process) -> int:
    """Add up the server and its children. Forked workers share most of their pages."""
    total = server.memory_info().rss
    for child in server.children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_full_info().uss
    return total


def _still_held(metrics_url: str) -> dict[str, float]:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(metrics_url) as page:
        gauges = r"(?m)^tokenwire_(requests_running|requests_waiting|kv_cache_usage_ratio) (.*)"
        return {name: float(value) for name, value in re.findall(gauges, page.read().decode())}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=3000, help="in each of the two runs")
    parser.add_argument("--model", help="default: SmolLM2-135M-Instruct in Q8_0")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        target, log = f"unix:{folder}/socket", Path(folder, "log")
        model = arguments.model or gguf_model("q8_0")
        command = [sys.executable, "-m", "tokenwire", "serve", model, "--listen", target]
        command += ["--metrics-listen=127.0.0.1:0", f"--max-concurrent={_SLOTS}"]
        with log.open("wb") as output:
            server = subprocess.Popen(command, stderr=output)
        try:
            while "serving" not in log.read_text():
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.2)
            url = re.findall(r"metrics on (\S+)", log.read_text())[0]
            passed = asyncio.run(soak(psutil.Process(server.pid), target, url, arguments.requests))
            if failure := re.search(r"(?m)^.*\n *Traceback.*(\n .*)*", log.read_text()):
                print(failure[0])
                passed = False
        finally:
            server.kill()
    print("passed" if passed else "FAILED")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
