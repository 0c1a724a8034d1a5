"""`make soak`: overload a server with mixed requests, and see whether it is as good afterwards."""

import argparse
import asyncio
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from contextlib import aclosing
from pathlib import Path
from typing import Any

import psutil

from tokenwire import AsyncClient, TokenwireError
from tools.artifacts import gguf_model
from tools.workspace import say

_SLOTS = 16
_CALLERS = 10 * _SLOTS
_HANG_SECONDS = 300
_MEMORY_GROWTH = 0.05
_WORDS = ("river", "seven", "naïve", "🦩", "the", "of", "code", "野家", "why", "\n")
_VARIETIES: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.05},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.5},
    {"stop": [".", " the"], "echo": True},
    {"min_chunk_tokens": 4, "priority": 1},
]
_MISTAKES: list[dict[str, Any]] = [
    {"top_p": 2},
    {"logit_bias": {10**7: 1}},
    {"adapter": "absent"},
    {"prompt": "word " * 9000, "messages": None},
    {"resume": {"resume_token": "nonsense"}},
]


async def one_request(client: AsyncClient, number: int, outcomes: Counter[str]) -> None:
    chance = random.Random(number)
    text = " ".join(chance.choices(_WORDS, k=chance.randint(1, 6)))
    chat = {"messages": [{"role": "system", "content": ""}, {"role": "user", "content": text}]}
    request = chance.choice([{"prompt": text}] * 3 + [chat]) | chance.choice(_VARIETIES)
    request |= {"max_tokens": chance.randint(1, 12), "seed": number, "timeout": _HANG_SECONDS}
    # Of every ten requests, one is invalid, two are cancelled and two use Complete.
    kind = number % 10
    if kind == 0:
        request |= chance.choice(_MISTAKES)
    elif kind in (1, 2):
        request |= {"max_tokens": 200, "suppress_eos": True, "stop": None}
    while True:
        try:
            outcomes[await _call(client, kind, request)] += 1
            return
        except TokenwireError as error:
            if error.reason != "QUEUE_FULL":
                expected = kind == 0 and error.code.name in ("INVALID_ARGUMENT", "NOT_FOUND")
                outcomes["invalid" if expected else f"FAILED: {error.code.name}"] += 1
                return
            outcomes["refused and sent again"] += 1
            await asyncio.sleep(int(error.metadata["retry_ms"]) / 1000 * chance.uniform(1, 20))


async def _call(client: AsyncClient, kind: int, request: dict[str, Any]) -> str:
    if kind in (3, 4):
        return "answered" if (await client.complete(**request)).finish_reason else "FAILED: cut"
    async with aclosing(client.generate(**request)) as stream:
        if kind == 1:  # Cancel before the first message, which mostly means in the queue.
            try:
                await asyncio.wait_for(anext(stream), 0.2)
            except TimeoutError:
                return "cancelled"
        async for chunk in stream:
            if kind in (1, 2) and chunk.token_ids:
                return "cancelled"
    return "answered" if chunk.finish_reason and kind else "FAILED: cut or accepted"


async def send(client: AsyncClient, numbers: range) -> Counter[str]:
    pending, outcomes = iter(numbers), Counter[str]()

    async def caller() -> None:
        for number in pending:
            await one_request(client, number, outcomes)

    await asyncio.gather(*(caller() for _ in range(_CALLERS)))
    return outcomes


async def soak(server: psutil.Process, target: str, metrics_url: str, requests: int) -> bool:
    async with AsyncClient(target) as client:
        warm_up = requests // 10
        say(f"Warming up with {warm_up} requests")
        await send(client, range(requests, requests + warm_up))
        before, started = server.memory_info().rss, time.monotonic()
        say(f"Sending {requests} requests from {_CALLERS} callers to {_SLOTS} slots")
        outcomes = await send(client, range(requests))
        seconds, after = time.monotonic() - started, server.memory_info().rss
    await asyncio.sleep(2)  # Let the last cancellations arrive and the gauges follow.
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(metrics_url) as page:
        gauges = r"^tokenwire_(requests_running|requests_waiting|kv_cache_usage_ratio) (.*)"
        held = dict(re.findall(gauges, page.read().decode(), re.MULTILINE))
    growth = after / before - 1
    print(f"{seconds:.0f} s: {dict(outcomes)}")
    print(f"memory: {before / 1e6:.1f} MB warm, {after / 1e6:.1f} MB at the end ({growth:+.1%})")
    print(f"still held: {held}")
    failed = any(outcome.startswith("FAILED") for outcome in outcomes)
    return not failed and [*map(float, held.values())] == [0] * 3 and growth <= _MEMORY_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--model", help="default: SmolLM2-135M-Instruct in Q8_0")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        target, log = f"unix:{folder}/socket", Path(folder, "log")
        command = [
            sys.executable,
            "-m",
            "tokenwire",
            "serve",
            arguments.model or gguf_model("q8_0"),
        ]
        command += ["--listen", target, "--metrics-listen=127.0.0.1:0"]
        with log.open("wb") as output:
            server = subprocess.Popen([*command, f"--max-concurrent={_SLOTS}"], stderr=output)
        try:
            while "serving" not in log.read_text():
                if server.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.2)
            url = re.findall(r"metrics on (\S+)", log.read_text())[0]
            passed = asyncio.run(soak(psutil.Process(server.pid), target, url, arguments.requests))
            passed &= "Traceback" not in log.read_text()
        finally:
            server.kill()
    print("passed" if passed else "FAILED")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
