"""Tokenwire and its peers, each in a process of its own and behind the same small interface."""

import asyncio
import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks import plain_transformers
from benchmarks.wire import HOST, grpc_messages, http_lines
from benchmarks.workload import ANSWER_TOKENS, SAMPLING, Score, score_streams
from tokenwire import Client, TokenwireError
from tokenwire.v1 import generation_pb2 as pb
from tools.artifacts import llama_cpp_program
from tools.rigs import vllm_command

_GENERATE = "/tokenwire.v1.GenerationService/Generate"


@dataclass(frozen=True)
class Contender:
    name: str
    pid: int
    run: Callable[[list[list[int]]], Awaitable[Score]]

    def peak_bytes(self) -> int:
        process = psutil.Process(self.pid)
        return sum(map(_peak_bytes, [process, *process.children(recursive=True)]))


def _peak_bytes(process: psutil.Process) -> int:
    """Resident memory at its highest; where the system keeps no such mark, as it is now."""
    with suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            return int(peak[1]) * 1024
    return process.memory_info().rss


@asynccontextmanager
async def tokenwire(
    model: Path, *flags: object, python: Path = Path(sys.executable), name: str = "Tokenwire"
) -> AsyncIterator[Contender]:
    port = _free_port()
    command = [python, "-m", "tokenwire", "serve", model, "--listen", f"{HOST}:{port}"]

    async def is_ready() -> bool:
        with Client(f"{HOST}:{port}") as client:
            return client.health()

    async def stream(prompt: list[int]) -> AsyncIterator[int]:
        request = pb.GenerateRequest(
            tokens=pb.Tokens(ids=prompt),
            sampling=SAMPLING,
            stopping=pb.Stopping(max_tokens=ANSWER_TOKENS, suppress_eos=True),
        )
        async for message in grpc_messages(port, _GENERATE, request.SerializeToString()):
            yield len(pb.GenerateResponse.FromString(message).token_ids)

    async with _serving([*command, *flags], is_ready) as pid:
        yield Contender(name, pid, lambda prompts: score_streams(list(map(stream, prompts))))


@asynccontextmanager
async def llama_server(model: Path, threads: int, *flags: str) -> AsyncIterator[Contender]:
    port = _free_port()
    command = [llama_cpp_program("llama-server"), "-m", model, "--host", HOST, "--port", port]

    def stream(prompt: list[int]) -> AsyncIterator[int]:
        body = {"prompt": prompt, "n_predict": ANSWER_TOKENS, "ignore_eos": True, "stream": True}
        return _events(port, "/completion", body, lambda event: event["tokens_predicted"])

    is_ready = partial(_is_healthy, port)
    async with _serving([*command, "--threads", threads, *flags], is_ready) as pid:
        name = " ".join(["llama-server", *flags])
        yield Contender(name, pid, lambda prompts: score_streams(list(map(stream, prompts))))


@asynccontextmanager
async def vllm_serve(model: Path, *flags: str) -> AsyncIterator[Contender]:
    port = _free_port()
    command = [vllm_command(), "serve", model, "--host", HOST, "--port", port, *flags]

    def stream(prompt: list[int]) -> AsyncIterator[int]:
        body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        return _events(port, "/v1/completions", body, lambda e: e["usage"]["completion_tokens"])

    async with _serving(command, partial(_is_healthy, port)) as pid:
        yield Contender(
            "vllm serve", pid, lambda prompts: score_streams(list(map(stream, prompts)))
        )


@asynccontextmanager
async def plain_generate(model: Path, threads: int) -> AsyncIterator[Contender]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as worker:

        def run(prompts: list[list[int]]) -> Awaitable[Score]:
            return asyncio.wrap_future(
                worker.submit(plain_transformers.run, model, threads, prompts)
            )

        yield Contender("generate, one static batch", worker.submit(os.getpid).result(), run)


@asynccontextmanager
async def _serving(
    command: list[Any], is_ready: Callable[[], Awaitable[bool]]
) -> AsyncIterator[int]:
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process,
    ):
        try:
            while process.poll() is None:
                with suppress(OSError, TokenwireError):
                    if await is_ready():
                        break
                await asyncio.sleep(0.2)
            else:
                log.seek(0)
                raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-3000:]}")
            yield process.pid
        finally:
            process.terminate()


async def _is_healthy(port: int) -> bool:
    lines = [line async for line in http_lines(port, "GET /health")]
    return bool(lines) and b" 200 " in lines[0]


async def _events(
    port: int, path: str, body: dict[str, Any], total_tokens: Callable[[Any], int]
) -> AsyncIterator[int]:
    """The new tokens in each server-sent event."""
    seen = 0
    async for line in http_lines(port, f"POST {path}", body | SAMPLING):
        if line.startswith(b"data: {"):
            total = total_tokens(json.loads(line[6:]))
            yield total - seen
            seen = total


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])
