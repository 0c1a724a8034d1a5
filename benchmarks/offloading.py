"""Compare offloading with accelerate's and DeepSpeed's, on a model held to a third of its size."""

import asyncio
import json
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks import servers
from benchmarks.calls import SAMPLED, Request, at_once
from benchmarks.models import MODELS, load_tokenizer
from benchmarks.processes import Process
from benchmarks.tables import describe_run, format_median, format_ratios, print_table
from benchmarks.texts import Texts
from benchmarks.workloads import stories
from tools.artifacts import hub_model
from tools.engine_environments import deepspeed_python, deepspeed_variables
from tools.workspace import CACHE, ROOT, say

_MODEL = MODELS["1.7b"]
_STREAMS = 16


@dataclass
class _Contender:
    name: str
    process: Process
    seconds: Callable[[Sequence[Request]], Awaitable[float]]
    rates: list[float] = field(default_factory=list)
    read_bytes: list[float] = field(default_factory=list)


async def measure(threads: int, rounds: int) -> None:
    folder = hub_model(_MODEL)
    cap = sum(path.stat().st_size for path in folder.glob("*.safetensors")) // 3
    flags = ("--device=cpu", "--threads", threads, "--max-memory", cap)
    async with AsyncExitStack() as stack:
        contenders = [
            await stack.enter_async_context(_static_batch(kind, folder, cap, threads))
            for kind in ("accelerate", "deepspeed")
        ]
        for name, own in (("float32", ()), ("int8", ("--quantize=int8",))):
            server = await stack.enter_async_context(servers.tokenwire(folder, *flags, *own))
            seconds = partial(_served_seconds, server)
            contenders.append(_Contender(f"Tokenwire, {name}", server.process, seconds))
        for each in contenders:
            await each.seconds([replace(request, tokens=2) for request in _requests(0)[:2]])
        for number in range(rounds):
            for each in contenders[:: -1 if number % 2 else 1]:
                await _run_round(each, _requests(number + 1))
        print_table(
            f"Offloading {describe_run(_MODEL, threads, rounds)}, within {cap / 1e6:,.0f} MB",
            [
                *("server", "tokens/s", "against accelerate", "against DeepSpeed"),
                *("read from disk a step, MB", "peak memory, MB"),
            ],
            [_row(each, contenders[:2]) for each in contenders],
        )


async def _run_round(contender: _Contender, requests: Sequence[Request]) -> None:
    counters = psutil.Process(contender.process.pid).io_counters
    before, steps = counters().read_bytes, requests[0].tokens
    contender.rates.append(len(requests) * steps / await contender.seconds(requests))
    contender.read_bytes.append((counters().read_bytes - before) / steps)
    say(f"{contender.name}: {contender.rates[-1]:.1f} tokens/s")


def _row(own: _Contender, baselines: Sequence[_Contender]) -> list[str]:
    ratios = (
        format_ratios([a / b for a, b in zip(own.rates, each.rates, strict=True)])
        * (own is not each)
        for each in baselines
    )
    sizes = ([each / 1e6 for each in own.read_bytes], [own.process.peak_bytes() / 1e6])
    return [own.name, format_median(own.rates), *ratios, *map(format_median, sizes)]


def _requests(number: int) -> list[Request]:
    return stories(_STREAMS, Texts(load_tokenizer(_MODEL), "offloading", number))


async def _served_seconds(server: servers.Server, requests: Sequence[Request]) -> float:
    return max(response.arrivals[-1] for response in await at_once(server.stream, requests))


@asynccontextmanager
async def _static_batch(
    kind: str, model: Path, cap: int, threads: int
) -> AsyncIterator[_Contender]:
    on_deepspeed = kind == "deepspeed"
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        process = await asyncio.create_subprocess_exec(
            deepspeed_python() if on_deepspeed else sys.executable,
            *map(str, ("-m", "benchmarks.static_batch", kind, model, cap, threads, folder)),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=os.environ | (deepspeed_variables() if on_deepspeed else {}),
            cwd=ROOT,
        )

        async def seconds(requests: Sequence[Request]) -> float:
            assert process.stdin
            assert process.stdout
            lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), requests[0].tokens)
            batch = {"prompts": [list(each.prompt) for each in requests], **lengths, **SAMPLED}
            process.stdin.write(f"{json.dumps(batch)}\n".encode())
            if not (line := await process.stdout.readline()):
                raise RuntimeError(f"{kind} has stopped; its log is above")
            return float(line)

        name = "DeepSpeed ZeRO-3 on disk" if on_deepspeed else "accelerate"
        try:
            yield _Contender(f"{name}, bfloat16", Process(process.pid, 0, ""), seconds)
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()
