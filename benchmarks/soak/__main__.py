"""Overload servers with ordinary and costly requests, and with tenants that compete."""

import argparse
import asyncio
import sys

from benchmarks.soak import other_models, tenants
from benchmarks.soak.overload import overload
from benchmarks.soak.report import Checks, show
from benchmarks.soak.server import SLOTS, Server, serving
from tools.artifacts import EMBEDDING_MODEL, VISION_MODEL, gguf_model, hub_model
from tools.workspace import say

_GAUGES = ("requests_running", "requests_waiting", "kv_cache_usage_ratio")
_PARTS = ("overload", "tenants", "images", "embeddings")


async def run_part(part: str, arguments: argparse.Namespace) -> Checks:
    seconds, checks = arguments.seconds, Checks()
    if part == "images":
        flags = [str(hub_model(VISION_MODEL))]
    elif part == "embeddings":
        flags = [str(hub_model(EMBEDDING_MODEL))]
    else:
        flags = [arguments.model or str(gguf_model("q8_0")), f"--max-concurrent={SLOTS}"]
        # The default cache grows with use, which would pass for a leak.
        flags += ["--cache-tokens=8192"] * (part == "overload")
    async with serving(*flags) as server:
        if part == "overload":
            checks = await overload(server, arguments.requests)
        elif part == "tenants":
            for protocol in tenants.PROTOCOLS:
                checks |= await tenants.beside_a_flood(server, protocol, seconds)
                checks |= await tenants.two_floods(server, protocol, seconds)
        elif part == "images":
            checks = await other_models.images(server, 3 * seconds)
        else:
            checks = await other_models.embeddings(server, seconds)
        return checks | await _left_behind(server)


async def _left_behind(server: Server) -> Checks:
    await asyncio.sleep(3)  # Let the last cancellations arrive and the gauges follow.
    held, traceback = {name: server.metric(name) for name in _GAUGES}, server.traceback()
    return {
        f"still held: {held}": not any(held.values()),
        f"traceback in the log: {traceback or 'none'}": not traceback,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=_PARTS, action="append", help="run this part")
    parser.add_argument("--requests", type=int, default=3000, help="in each run of the overload")
    parser.add_argument("--seconds", type=float, default=30, help="of each other measurement")
    parser.add_argument("--model", help="the text model; default: SmolLM2-135M-Instruct in Q8_0")
    arguments, passed = parser.parse_args(), True
    for part in arguments.only or _PARTS:
        say(f"Soaking: {part}")
        passed &= show(asyncio.run(run_part(part, arguments)))
    print("passed" if passed else "FAILED")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
