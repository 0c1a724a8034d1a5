"""What Tokenwire itself costs, and whether that grows with the load."""

import random
import sys
import time
from contextlib import AbstractAsyncContextManager
from statistics import median

import psutil

from benchmarks import contenders
from benchmarks.calls import Ask
from benchmarks.contenders import Contender
from benchmarks.no_model import VOCAB_SIZE
from benchmarks.wire import HOST
from benchmarks.workloads import at_once
from tokenwire import Client

# Streams, prompt tokens and answer tokens: a base, and then ten times each.
_SHAPES = [(25, 200, 400), (250, 200, 400), (25, 2000, 400), (25, 200, 4000)]


def _server(model: str) -> AbstractAsyncContextManager[Contender]:
    command = (sys.executable, "-m", "benchmarks.no_model")
    return contenders.tokenwire(model, "--max-concurrent=256", command=command)


def _asks(streams: int, prompt: int, answer: int) -> list[Ask]:
    return [Ask(random.choices(range(VOCAB_SIZE), k=prompt), answer) for _ in range(streams)]


async def measure(rounds: int) -> None:
    async with _server("backend") as server:
        speeds, messages = [], []
        for _ in range(rounds):
            asks, start = _asks(256, 32, 256), time.perf_counter()
            answers = await at_once(server.stream, asks)
            seconds = time.perf_counter() - start
            speeds.append(256 * 256 / seconds)
            messages.append(sum(len(answer.moments) for answer in answers) / seconds)
        print(f"256 streams: {median(speeds):,.0f} tokens/s in {median(messages):,.0f} messages/s")
        with Client(f"{HOST}:{server.port}") as client:
            waits = []
            for _ in range(500):
                start = time.perf_counter()
                for _ in client.generate(tokens=range(32), max_tokens=1):
                    waits.append(time.perf_counter() - start)
        print(f"first token, through the Python client: {median(waits) * 1000:.2f} ms\n")

    print(
        "| streams | prompt | answer | CPU, µs a token | memory, KB a stream |\n" + "|---" * 5 + "|"
    )
    for streams, prompt, answer in _SHAPES:
        async with _server("runner") as server:
            process, costs = psutil.Process(server.pid), []
            await at_once(server.stream, _asks(4, 8, 8))
            idle_bytes = server.peak_bytes()
            for number in range(min(rounds, 3)):
                before = sum(process.cpu_times()[:2])
                await at_once(server.stream, _asks(streams, prompt, answer))
                costs.append((sum(process.cpu_times()[:2]) - before) / (streams * answer))
                if not number:
                    each = (server.peak_bytes() - idle_bytes) / streams / 1e3
            microseconds = median(costs) * 1e6
            print(f"| {streams} | {prompt:,} | {answer:,} | {microseconds:.0f} | {each:.0f} |")
