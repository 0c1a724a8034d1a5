"""Measure Tokenwire's own overhead, and whether it grows with the load."""

import random
import time
from contextlib import AbstractAsyncContextManager
from statistics import median

import psutil

from benchmarks import servers
from benchmarks.calls import Request, at_once
from benchmarks.tables import format_median, print_table
from benchmarks.wire import HOST
from tokenwire import Client

# These are a step's milliseconds, the streams, and the tokens of a prompt and of an answer.
_SHAPES = [
    *((0, 256, 200, 400), (0, 256, 2000, 400), (0, 256, 200, 2000), (10, 256, 200, 400)),
    *((0, 1, 200, 4000), (5, 1, 200, 400)),
]
_HEADER = (
    *("step, ms", "streams", "prompt", "answer"),
    *("CPU, µs a token", "tokens/s", "tokens a message", "memory, KB a stream"),
)


async def measure(rounds: int) -> None:
    title = "The whole server over a runner that is given its tokens"
    print_table(title, _HEADER, [await _row(*shape, rounds) for shape in _SHAPES])
    row = ["first token through the Python client, ms", f"{await _first_token() * 1000:.2f}"]
    print_table("One short call", ["figure", "Tokenwire"], [row])


async def _row(step_ms: int, streams: int, prompt: int, answer: int, rounds: int) -> list[str]:
    tokens, figures, peaks = streams * answer, [], []
    async with _server(step_ms) as server:
        process = psutil.Process(server.process.pid)
        await at_once(server.stream, _requests(4, 8, 8))
        idle_bytes = server.process.peak_bytes()
        for _ in range(rounds):
            requests = _requests(streams, prompt, answer)
            cpu_before, start = sum(process.cpu_times()[:2]), time.perf_counter()
            responses = await at_once(server.stream, requests)
            seconds, cpu = time.perf_counter() - start, sum(process.cpu_times()[:2]) - cpu_before
            messages = sum(len(response.arrivals) for response in responses)
            figures.append((cpu / tokens * 1e6, tokens / seconds, tokens / messages))
            peaks.append(server.process.peak_bytes())
    shape = [f"{value:,}" for value in (step_ms, streams, prompt, answer)]
    kilobytes = (peaks[0] - idle_bytes) / streams / 1e3
    return [*shape, *map(format_median, zip(*figures, strict=True)), f"{kilobytes:,.0f}"]


async def _first_token() -> float:
    waits = []
    async with _server(0) as server:
        with Client(f"{HOST}:{server.port}") as client:
            for _ in range(500):
                start = time.perf_counter()
                for _ in client.generate(tokens=range(32), max_tokens=1):
                    waits.append(time.perf_counter() - start)
    return median(waits)


def _server(step_ms: int) -> AbstractAsyncContextManager[servers.Server]:
    return servers.tokenwire(step_ms, "--max-concurrent=256", command=servers.NO_MODEL)


def _requests(streams: int, prompt: int, answer: int) -> list[Request]:
    # Importing it loads the server's runtime, which the other parts do not need.
    from benchmarks.no_model import VOCAB_SIZE

    return [Request(random.choices(range(VOCAB_SIZE), k=prompt), answer) for _ in range(streams)]
