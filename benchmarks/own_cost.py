"""What Tokenwire itself costs, and whether that grows with the load."""

import random
import sys
import time
from contextlib import AbstractAsyncContextManager
from statistics import median

import psutil

from benchmarks import servers
from benchmarks.calls import Request, at_once
from benchmarks.tables import format_median, print_table
from benchmarks.wire import HOST
from tokenwire import Client

# Streams, prompt tokens and answer tokens: a base, and then ten times each.
_SHAPES = [(25, 200, 400), (250, 200, 400), (25, 2000, 400), (25, 200, 4000)]


async def measure(rounds: int) -> None:
    rows = await _transport_rows(rounds)
    print_table("The server over a backend that takes no time", ["figure", "Tokenwire"], rows)
    print_table(
        "The batch loop and the sampler over an engine that takes no time",
        ["streams", "prompt", "answer", "CPU, µs a token", "memory, KB a stream"],
        [await _loop_row(*shape, min(rounds, 3)) for shape in _SHAPES],
    )


async def _transport_rows(rounds: int) -> list[list[str]]:
    speeds, messages, waits = [], [], []
    async with _server("backend") as server:
        for _ in range(rounds):
            requests, start = _requests(256, 32, 256), time.perf_counter()
            responses = await at_once(server.stream, requests)
            seconds = time.perf_counter() - start
            speeds.append(256 * 256 / seconds)
            messages.append(sum(len(response.arrivals) for response in responses) / seconds)
        with Client(f"{HOST}:{server.port}") as client:
            for _ in range(500):
                start = time.perf_counter()
                for _ in client.generate(tokens=range(32), max_tokens=1):
                    waits.append(time.perf_counter() - start)
    return [
        ["256 streams, tokens/s", format_median(speeds)],
        ["256 streams, messages/s", format_median(messages)],
        ["first token through the Python client, ms", f"{median(waits) * 1000:.2f}"],
    ]


async def _loop_row(streams: int, prompt: int, answer: int, rounds: int) -> list[str]:
    async with _server("runner") as server:
        process, costs, peaks = psutil.Process(server.process.pid), [], []
        await at_once(server.stream, _requests(4, 8, 8))
        idle_bytes = server.process.peak_bytes()
        for _ in range(rounds):
            before = sum(process.cpu_times()[:2])
            await at_once(server.stream, _requests(streams, prompt, answer))
            costs.append((sum(process.cpu_times()[:2]) - before) / (streams * answer))
            peaks.append(server.process.peak_bytes())
    kilobytes = (peaks[0] - idle_bytes) / streams / 1e3
    return [f"{value:,.0f}" for value in (streams, prompt, answer, median(costs) * 1e6, kilobytes)]


def _server(model: str) -> AbstractAsyncContextManager[servers.Server]:
    command = (sys.executable, "-m", "benchmarks.no_model")
    return servers.tokenwire(model, "--max-concurrent=256", command=command)


def _requests(streams: int, prompt: int, answer: int) -> list[Request]:
    # Importing it loads the server's runtime, which the other parts do not need.
    from benchmarks.no_model import VOCAB_SIZE

    return [Request(random.choices(range(VOCAB_SIZE), k=prompt), answer) for _ in range(streams)]
