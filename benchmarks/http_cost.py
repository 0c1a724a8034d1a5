"""Compare HTTP with gRPC on one server, with the same requests in turns.

Both clients are bare sockets, and their own CPU time is a figure. HTTP streams `/v1/completions`
with a count in each event, since each message of gRPC has its token ids.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import mean, median
from typing import NamedTuple

import psutil

from benchmarks import servers
from benchmarks.calls import SAMPLED, Request, Response, Stream
from benchmarks.models import load_tokenizer
from benchmarks.tables import describe_run, format_median, format_ratios, print_table
from benchmarks.texts import Texts
from benchmarks.wire import HOST, connect
from tools.artifacts import TEST_MODEL, gguf_model, hub_model
from tools.ports import free_port
from tools.workspace import say

_HTTP, _GRPC = "HTTP", "gRPC"
_CLIENTS = {_HTTP: servers.over_http, _GRPC: servers.over_grpc}
# This order favours neither under a steady drift, nor under a cycle of two or four turns.
_TURNS = (_HTTP, _GRPC, _GRPC, _HTTP, _GRPC, _HTTP, _HTTP, _GRPC)
_STREAMS, _PROMPT_TOKENS = 16, 32
# A longer prefill varies by more than either API costs.
_SHORT_PROMPT_TOKENS, _SHORT_PROMPTS = 4, 40
# The server finishes with a call after its last byte, which must not delay the next one.
_PAUSE_SECONDS = 0.005


@dataclass(frozen=True)
class _Engine:
    name: str
    arguments: Sequence[object]
    answer_tokens: int
    command: Sequence[object] = servers.TOKENWIRE


class _Burst(NamedTuple):
    tokens_a_second: float
    tokens_a_message: float
    server_microseconds_a_token: float
    client_microseconds_a_message: float


class _Round(NamedTuple):
    bursts: dict[str, _Burst]
    first_token_ms: dict[str, float]
    added_ms: float


async def measure(threads: int, rounds: int) -> None:
    engines = [
        _Engine("transformers, float32", (hub_model(), "--threads", threads, "--device=cpu"), 64),
        # A float32 GGUF slows down as its cache fills, which would favour the first turn.
        _Engine(
            "llama.cpp, Q8_0", (gguf_model("q8_0"), "--backend=llama-cpp", "--threads", threads), 64
        ),
        _Engine("no model, 5 ms a step", (5,), 200, servers.NO_MODEL),
        _Engine("no model, 0 ms a step", (0,), 2000, servers.NO_MODEL),
    ]
    results = {engine.name: await _run_rounds(engine, rounds) for engine in engines}
    run = describe_run(TEST_MODEL, threads, rounds)
    print_table(
        f"HTTP against gRPC at {_STREAMS} streams on {run}",
        ["engine", "HTTP, tokens/s", "gRPC, tokens/s", "HTTP against gRPC"],
        [[name, *_throughput_cells(each)] for name, each in results.items()],
    )
    print_table(
        f"The first token of a {_SHORT_PROMPT_TOKENS}-token prompt, on an open connection",
        ["engine", "HTTP, ms", "gRPC, ms", "HTTP adds, ms"],
        [[name, *_first_token_cells(each)] for name, each in results.items()],
    )
    print_table(
        f"The work at {_STREAMS} streams, as HTTP / gRPC",
        ["engine", "tokens a message", "server's CPU, µs a token", "client's CPU, µs a message"],
        [[name, *_work_cells(each)] for name, each in results.items()],
    )


class _Caller:
    """It calls one server through either API."""

    def __init__(self, server: servers.Server, http_port: int) -> None:
        self._ports = {_HTTP: http_port, _GRPC: server.port}
        self._process = psutil.Process(server.process.pid)
        self._salts = itertools.count()

    async def run_round(self, long: Sequence[Request], short: Sequence[Request]) -> _Round:
        # Only the first burst would find a cache full of short prompts, so it does not count.
        await self._burst(_GRPC, long)
        turns = [(api, await self._burst(api, long)) for api in _TURNS]
        bursts = {api: _mean([burst for name, burst in turns if name == api]) for api in _CLIENTS}
        async with self._open(_HTTP) as http, self._open(_GRPC) as grpc:
            streams = {_HTTP: http, _GRPC: grpc}
            waits = [await self._first_token_ms(streams, request) for request in short]
        medians = {api: median(wait[api] for wait in waits) for api in _CLIENTS}
        return _Round(bursts, medians, median(wait[_HTTP] - wait[_GRPC] for wait in waits))

    async def _burst(self, api: str, requests: Sequence[Request]) -> _Burst:
        async with AsyncExitStack() as stack:
            streams = [await stack.enter_async_context(self._open(api)) for _ in requests]
            await asyncio.sleep(_PAUSE_SECONDS)
            before = self._clocks()
            responses = await asyncio.gather(*map(self._read, streams, requests))
            seconds, server, client = (b - a for a, b in zip(before, self._clocks(), strict=True))
        tokens = sum(len(response.ids) for response in responses)
        messages = sum(len(response.arrivals) for response in responses)
        return _Burst(
            tokens / seconds, tokens / messages, server / tokens * 1e6, client / messages * 1e6
        )

    async def _first_token_ms(
        self, streams: dict[str, Stream], request: Request
    ) -> dict[str, float]:
        waits = dict.fromkeys(streams, 0.0)
        for api in _TURNS:
            await asyncio.sleep(_PAUSE_SECONDS)
            response = await self._read(streams[api], request)
            waits[api] += response.arrivals[0] * 1000 / _TURNS.count(api)
        return waits

    async def _read(self, stream: Stream, request: Request) -> Response:
        """Use a new salt, so that no call finds its twin's prefix or n-grams."""
        return await Response().read(stream, replace(request, salt=str(next(self._salts))))

    @asynccontextmanager
    async def _open(self, api: str) -> AsyncIterator[Stream]:
        """Connect ahead of the timing, as real clients keep their connections."""
        async with connect(self._ports[api]) as connection:
            yield partial(_CLIENTS[api], connection)

    def _clocks(self) -> tuple[float, float, float]:
        return time.perf_counter(), sum(self._process.cpu_times()[:2]), time.process_time()


async def _run_rounds(engine: _Engine, rounds: int) -> list[_Round]:
    http_port, results = free_port(), []
    flags = (f"--max-concurrent={_STREAMS}", "--http-listen", f"{HOST}:{http_port}")
    async with servers.tokenwire(*engine.arguments, *flags, command=engine.command) as server:
        caller, warm_up = _Caller(server, http_port), _writer(0)
        await caller.run_round(warm_up(_STREAMS, _SHORT_PROMPT_TOKENS, 2), warm_up(2, 2, 1))
        for number in range(1, rounds + 1):
            write = _writer(number)
            long = write(_STREAMS, _PROMPT_TOKENS, engine.answer_tokens)
            result = await caller.run_round(long, write(_SHORT_PROMPTS, _SHORT_PROMPT_TOKENS, 1))
            results.append(result)
            http, grpc, ratio = _throughput_cells([result])
            figures = f"{http} / {grpc} tokens/s = {ratio}, {result.added_ms:+.2f} ms"
            say(f"{engine.name}, round {number}, HTTP against gRPC: {figures}")
    return results


def _writer(round_number: int) -> Callable[[int, int, int], list[Request]]:
    # Importing it loads the server's runtime, which the other parts do not need.
    from benchmarks.no_model import VOCAB_SIZE

    texts = Texts(load_tokenizer(TEST_MODEL), "http", round_number)

    def write(count: int, prompt_tokens: int, answer_tokens: int) -> list[Request]:
        """The seeds give both APIs the same answers, so that speculation gains alike."""
        prompts = (
            [token % VOCAB_SIZE for token in texts.story(prompt_tokens)] for _ in range(count)
        )
        return [
            Request(prompt, answer_tokens, {**SAMPLED, "seed": seed})
            for seed, prompt in enumerate(prompts, 1)
        ]

    return write


def _mean(bursts: Sequence[_Burst]) -> _Burst:
    return _Burst(*map(mean, zip(*bursts, strict=True)))


def _throughput_cells(rounds: Sequence[_Round]) -> list[str]:
    http, grpc = ([each.bursts[api].tokens_a_second for each in rounds] for api in _CLIENTS)
    ratios = [ours / baseline for ours, baseline in zip(http, grpc, strict=True)]
    return [format_median(http), format_median(grpc), format_ratios(ratios)]


def _first_token_cells(rounds: Sequence[_Round]) -> list[str]:
    waits = [f"{median(each.first_token_ms[api] for each in rounds):.2f}" for api in _CLIENTS]
    added = [each.added_ms for each in rounds]
    spread = f" ({min(added):+.2f} to {max(added):+.2f})" if len(added) > 1 else ""
    return [*waits, f"{median(added):+.2f}{spread}"]


def _work_cells(rounds: Sequence[_Round]) -> list[str]:
    http, grpc = (zip(*(each.bursts[api] for each in rounds), strict=True) for api in _CLIENTS)
    _, *cells = (" / ".join(map(format_median, pair)) for pair in zip(http, grpc, strict=True))
    return cells
