"""Tokenwire and its peers, each in a process of its own and behind the same small interface."""

import asyncio
import json
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.calls import Ask, Stream
from benchmarks.texts import Texts
from benchmarks.wire import HOST, grpc_messages, http_lines
from tokenwire import Client, TokenwireError
from tokenwire.v1 import generation_pb2 as pb
from tools.artifacts import llama_cpp_program
from tools.rigs import transformers_command, vllm_command

_GENERATE = "/tokenwire.v1.GenerationService/Generate"


@dataclass(frozen=True)
class Contender:
    name: str
    pid: int
    port: int
    stream: Stream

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
    model: object,
    *flags: object,
    command: Sequence[object] = (sys.executable, "-m", "tokenwire"),
    name: str = "Tokenwire",
) -> AsyncIterator[Contender]:
    port = _free_port()

    async def is_ready() -> bool:
        with Client(f"{HOST}:{port}") as client:
            return client.health()

    async def stream(ask: Ask) -> AsyncIterator[Sequence[int]]:
        request = pb.GenerateRequest(
            tokens=pb.Tokens(ids=ask.prompt),
            sampling=ask.sampling,
            stopping=pb.Stopping(max_tokens=ask.tokens, suppress_eos=not ask.schema),
            constraint=ask.schema and pb.Constraint(json_schema=json.dumps(ask.schema)),
        )
        async for message in grpc_messages(port, _GENERATE, request.SerializeToString()):
            yield pb.GenerateResponse.FromString(message).token_ids

    serve = [*command, "serve", model, "--listen", f"{HOST}:{port}", *flags]
    async with _serving(serve, is_ready) as pid:
        yield Contender(name, pid, port, stream)


@asynccontextmanager
async def llama_server(model: Path, threads: int, flags: str = "") -> AsyncIterator[Contender]:
    port = _free_port()
    command = [llama_cpp_program("llama-server"), "-m", model, "--host", HOST, "--port", port]

    async def stream(ask: Ask) -> AsyncIterator[Sequence[int]]:
        body = {"prompt": ask.prompt, "n_predict": ask.tokens, "return_tokens": True}
        body |= {"json_schema": ask.schema} if ask.schema else {"ignore_eos": True}
        seen = 0
        async for event in _events(port, "/completion", {**body, **ask.sampling}):
            # It leaves out the id of a token that ends inside a character.
            gained, seen = event["tokens_predicted"] - seen, event["tokens_predicted"]
            yield [*event["tokens"], *[0] * gained][:gained]

    command += ["--threads", threads, *flags.split()]
    async with _serving(command, partial(_is_healthy, port)) as pid:
        yield Contender(f"llama-server {flags}".strip(), pid, port, stream)


@asynccontextmanager
async def vllm_serve(model: Path, *flags: str) -> AsyncIterator[Contender]:
    port = _free_port()
    command = [vllm_command(), "serve", model, "--host", HOST, "--port", port, *flags]

    async def stream(ask: Ask) -> AsyncIterator[Sequence[int]]:
        body = {"prompt": ask.prompt, "max_tokens": ask.tokens, "ignore_eos": True, **ask.sampling}
        body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        async for ids in _counted(_events(port, "/v1/completions", body)):
            yield ids

    async with _serving(command, partial(_is_healthy, port)) as pid:
        yield Contender("vllm serve", pid, port, stream)


@asynccontextmanager
async def transformers_serve(model: Path, name: str, threads: int) -> AsyncIterator[Contender]:
    """It takes only text, and tells its count only at the end."""
    port, tokenizer = _free_port(), Texts.tokenizer(name)
    command = ["env", f"OMP_NUM_THREADS={threads}", *transformers_command(), "serve", model]
    command += ["--host", HOST, "--port", str(port), "--device=cpu", "--dtype=float32"]
    # Left alone it would size its cache for most of the machine's memory.
    command += [
        "--continuous-batching",
        "--cb-num-blocks=32",
        "--cb-max-batch-tokens=512",
    ]

    async def stream(ask: Ask) -> AsyncIterator[Sequence[int]]:
        config = {
            "do_sample": True,
            "eos_token_id": -1,
            "max_new_tokens": ask.tokens,
            **ask.sampling,
        }
        body = {
            "model": str(model),
            "prompt": tokenizer.decode(ask.prompt),
            "max_tokens": ask.tokens,
        }
        body |= {"generation_config": json.dumps(config), "stream_options": {"include_usage": True}}
        async for ids in _counted(_events(port, "/v1/completions", body)):
            yield ids

    async with _serving(command, partial(_is_healthy, port)) as pid:
        yield Contender("transformers serve --continuous-batching", pid, port, stream)


def bare_llama_cpp(
    model: Path, threads: int, prompt: int, answer: int, levels: list[int]
) -> list[float]:
    """Generated tokens a second at each level, prefill included, in the better KV mode."""
    command = [llama_cpp_program("llama-batched-bench"), "-m", model, "-t", threads, "-c", 4096]
    command += ["-npp", prompt, "-ntg", answer, "-npl", ",".join(map(str, levels))]
    modes = []
    for mode in ([], ["-kvu"]):
        arguments = map(str, [*command, *mode, "--output-format", "jsonl"])
        output = subprocess.run(list(arguments), capture_output=True, text=True, check=True).stdout
        rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        modes.append([row["pl"] * answer / row["t"] for row in rows])
    return [max(speeds) for speeds in zip(*modes, strict=True)]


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


async def _events(port: int, path: str, body: dict[str, Any]) -> AsyncIterator[Any]:
    async for line in http_lines(port, f"POST {path}", body | {"stream": True}):
        if line.startswith(b"data: {"):
            yield json.loads(line[6:])


async def _counted(events: AsyncIterator[Any]) -> AsyncIterator[Sequence[int]]:
    seen = 0
    async for event in events:
        if usage := event.get("usage"):
            yield [0] * (usage["completion_tokens"] - seen)
            seen = usage["completion_tokens"]


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])
