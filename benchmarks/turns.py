"""Measure the first token of a chat's turn 10 on a hybrid and on a sliding-window model."""

import argparse
import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TypeAlias

from benchmarks import servers
from benchmarks.models import load_tokenizer
from benchmarks.servers import Server
from benchmarks.tables import describe_run, format_median, format_ratios, print_table
from benchmarks.texts import Texts
from benchmarks.turn_models import SHAPES, random_model
from benchmarks.wire import grpc_messages, http_lines
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends.loading.host import usable_threads
from tools.artifacts import TEST_MODEL
from tools.workspace import say

_TURNS, _SYSTEM_TOKENS, _QUESTION_TOKENS, _ANSWER_TOKENS = 10, 200, 40, 80
# The history never holds what was generated, so its length makes no difference to the next turn.
_GENERATED_TOKENS = 4
_ONE_SLOT = "-np 1 -c 4096 -cram 0"
# With a full-size cache, llama-server can go back to any token and needs no checkpoints.
_STARTS = {"hybrid": [_ONE_SLOT], "sliding-window": [_ONE_SLOT, f"{_ONE_SLOT} --swa-full"]}
_HEADER = ("server", "prompt tokens", "cached", "first token, ms", "speed against llama-server")

# A call yields for each message, with the count of cached tokens once the server tells it.
_Call: TypeAlias = Callable[[int, Sequence[int]], AsyncIterator[int]]


@dataclass(frozen=True)
class _Turn:
    prompt_tokens: int
    cached_tokens: int
    milliseconds: float


async def _call_tokenwire(port: int, prompt: Sequence[int]) -> AsyncIterator[int]:
    body = pb.GenerateRequest(
        tokens=pb.Tokens(ids=prompt),
        sampling=pb.Sampling(temperature=0),
        stopping=pb.Stopping(max_tokens=_GENERATED_TOKENS, suppress_eos=True),
    )
    method = "/tokenwire.v1.GenerationService/Generate"
    async for message in grpc_messages(port, method, body.SerializeToString()):
        response = pb.GenerateResponse.FromString(message)
        if response.token_ids or response.HasField("usage"):
            yield response.usage.cached_tokens


async def _call_llama_server(port: int, prompt: Sequence[int]) -> AsyncIterator[int]:
    body = {"prompt": prompt, "n_predict": _GENERATED_TOKENS, "temperature": 0, "ignore_eos": True}
    async for line in http_lines(port, "POST /completion", body | {"stream": True}):
        if line.startswith(b"data: {"):
            yield json.loads(line[6:]).get("timings", {}).get("cache_n", 0)


async def _last_turn(server: Server, call: _Call, number: int) -> _Turn:
    """Hold a chat whose template, as Qwen's does, leaves the thinking out of the history."""
    texts = Texts(load_tokenizer(TEST_MODEL), "turns", number)
    history = texts.turn("system", texts.story(_SYSTEM_TOKENS))
    for _ in range(_TURNS):
        question = texts.story(_QUESTION_TOKENS)
        prompt, start = history + texts.question(question, "<think>\n"), time.perf_counter()
        messages = [(time.perf_counter(), cached) async for cached in call(server.port, prompt)]
        history += texts.turn("user", question)
        history += texts.turn("assistant", texts.story(_ANSWER_TOKENS))
    turn = _Turn(len(prompt), messages[-1][1], (messages[0][0] - start) * 1000)
    say(f"{server.name}: {turn.milliseconds:.0f} ms, {turn.cached_tokens} cached")
    return turn


async def _best_flags(kind: str, gguf: Path, threads: int, rounds: int) -> str:
    """Take the best of the starts, and then turn flash attention off if that helps."""
    times: dict[str, float] = {}

    async def attempt(flags: str) -> None:
        async with servers.llama_server(gguf, threads, flags) as server:
            turns = [await _last_turn(server, _call_llama_server, -n) for n in range(1, rounds + 1)]
        times[flags] = median(turn.milliseconds for turn in turns)

    for flags in _STARTS[kind]:
        await attempt(flags)
    await attempt(f"{min(times, key=times.__getitem__)} -fa off")
    return min(times, key=times.__getitem__)


async def measure(kind: str, threads: int, rounds: int) -> None:
    folder, gguf = random_model(kind)
    flags = await _best_flags(kind, gguf, threads, min(rounds, 3))
    ours = ("--threads", threads, "--context-length=4096")
    launches = [
        (servers.llama_server(gguf, threads, flags), _call_llama_server),
        (
            servers.tokenwire(gguf, *ours, "--backend=llama-cpp", name="Tokenwire on llama.cpp"),
            _call_tokenwire,
        ),
        (
            servers.tokenwire(folder, *ours, "--quantize=int8", name="Tokenwire on transformers"),
            _call_tokenwire,
        ),
    ]
    async with AsyncExitStack() as stack:
        started = [(await stack.enter_async_context(launch), call) for launch, call in launches]
        turns: dict[str, list[_Turn]] = {server.name: [] for server, _ in started}
        for number in range(rounds):
            first = number % len(started)
            for server, call in (*started[first:], *started[:first]):
                turns[server.name].append(await _last_turn(server, call, number))
    baseline = next(iter(turns.values()))
    rows = [_row(name, each, baseline) for name, each in turns.items()]
    title = describe_run(f"Turn {_TURNS} on a {kind} model in 8 bits", threads, rounds)
    print_table(title, _HEADER, rows)


def _row(name: str, turns: list[_Turn], baseline: list[_Turn]) -> list[str]:
    pairs = zip(baseline, turns, strict=True)
    return [
        name,
        f"{turns[0].prompt_tokens:,}",
        f"{min(turn.cached_tokens for turn in turns):,}",
        format_median([turn.milliseconds for turn in turns]),
        format_ratios([theirs.milliseconds / ours.milliseconds for theirs, ours in pairs]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.turns", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_threads())
    options = parser.parse_args()
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    for kind in options.models:
        asyncio.run(measure(kind, options.threads, options.rounds))


if __name__ == "__main__":
    main()
