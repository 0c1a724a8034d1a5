"""Tokenwire and its baselines, each in a process of its own and behind the same interface."""

import asyncio
import json
import shlex
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.calls import Request, Stream
from benchmarks.models import load_tokenizer
from benchmarks.processes import Process, running
from benchmarks.wire import HOST, Connection, connect, http_lines
from tokenwire import Client
from tokenwire.v1 import generation_pb2 as pb
from tools.artifacts import hub_model, llama_cpp_program
from tools.engine_environments import openvino_programs, transformers_command, vllm_command
from tools.ports import free_port

TOKENWIRE = (sys.executable, "-m", "tokenwire")
NO_MODEL = (sys.executable, "-m", "benchmarks.no_model")
OPENVINO = "OpenVINO GenAI, greedy"
_GENERATE = "/tokenwire.v1.GenerationService/Generate"


@dataclass(frozen=True)
class Server:
    name: str
    process: Process
    port: int
    stream: Stream


@asynccontextmanager
async def tokenwire(
    model: object, *flags: object, command: Sequence[object] = TOKENWIRE, name: str = "Tokenwire"
) -> AsyncIterator[Server]:
    port = free_port()

    async def is_ready() -> bool:
        with Client(f"{HOST}:{port}") as client:
            return client.health()

    async def stream(request: Request) -> AsyncIterator[Sequence[int]]:
        async with connect(port) as connection:
            async for ids in over_grpc(connection, request):
                yield ids

    serve = [*command, "serve", model, "--listen", f"{HOST}:{port}", *flags]
    async with running(serve, is_ready) as process:
        yield Server(name, process, port, stream)


async def over_grpc(connection: Connection, request: Request) -> AsyncIterator[Sequence[int]]:
    schema = request.schema
    body = pb.GenerateRequest(
        tokens=pb.Tokens(ids=request.prompt),
        cache_salt=request.salt,
        sampling=request.sampling,
        stopping=pb.Stopping(max_tokens=request.tokens, suppress_eos=not schema),
        constraint=schema and pb.Constraint(json_schema=json.dumps(schema)),
    )
    async for message in connection.grpc_messages(_GENERATE, body.SerializeToString()):
        yield pb.GenerateResponse.FromString(message).token_ids


def over_http(connection: Connection, request: Request) -> AsyncIterator[Sequence[int]]:
    """Ask Tokenwire for what `over_grpc` does. The request must have no schema."""
    body = _completion(request) | {"cache_salt": request.salt, "stream": True}
    return _counted(connection.http_events("POST /v1/completions", body))


@asynccontextmanager
async def llama_server(model: Path, threads: int, flags: str) -> AsyncIterator[Server]:
    port = free_port()
    command = [llama_cpp_program("llama-server"), "-m", model, "--host", HOST, "--port", port]

    async def stream(request: Request) -> AsyncIterator[Sequence[int]]:
        body = {"prompt": request.prompt, "n_predict": request.tokens, "return_tokens": True}
        body |= {"json_schema": request.schema} if request.schema else {"ignore_eos": True}
        seen = 0
        async for event in _events(port, "/completion", {**body, **request.sampling}):
            # llama-server leaves out the id of a token that ends inside a character.
            gained, seen = event["tokens_predicted"] - seen, event["tokens_predicted"]
            yield [*event["tokens"], *[0] * gained][:gained]

    command += ["--threads", threads, *shlex.split(flags)]
    async with running(command, partial(_succeeds, port, "GET /health")) as process:
        yield Server(f"llama-server {flags}", process, port, stream)


@asynccontextmanager
async def openvino(model: Path, threads: int) -> AsyncIterator[Server]:
    port, script = free_port(), Path(__file__).with_name("openvino_server.py")

    async def exchange(body: object) -> AsyncIterator[Sequence[int]]:
        reader, writer = await asyncio.open_connection(HOST, port)
        with closing(writer):
            writer.write(f"{json.dumps(body)}\n".encode())
            async for line in reader:
                yield json.loads(line)

    def stream(request: Request) -> AsyncIterator[Sequence[int]]:
        return exchange({"prompt": request.prompt, "tokens": request.tokens})

    async def is_ready() -> bool:
        return not [ids async for ids in exchange(None)]

    command = [openvino_programs() / "python", "-I", script, model, HOST, port, threads]
    async with running(command, is_ready) as process:
        yield Server(OPENVINO, process, port, stream)


@asynccontextmanager
async def vllm_serve(
    model: Path, *flags: str, command: Sequence[object] = ()
) -> AsyncIterator[Server]:
    """Run `vllm serve`. Without a `command`, that is the CPU build in its own environment."""
    port = free_port()
    command = [
        *(command or [vllm_command()]),
        "serve",
        model,
        "--host",
        HOST,
        "--port",
        port,
        *flags,
    ]

    def stream(request: Request) -> AsyncIterator[Sequence[int]]:
        return _counted(_events(port, "/v1/completions", _completion(request)))

    async with running(command, partial(_succeeds, port, "GET /health")) as process:
        yield Server("vllm serve", process, port, stream)


@asynccontextmanager
async def transformers_serve(model: str, threads: int) -> AsyncIterator[Server]:
    """Run `transformers serve`, which takes only text and tells its count only at the end."""
    port, folder, tokenizer = free_port(), hub_model(model), load_tokenizer(model)
    command = ["env", f"OMP_NUM_THREADS={threads}", *transformers_command(), "serve", folder]
    command += ["--host", HOST, "--port", str(port), "--device=cpu", "--dtype=float32"]
    # By default, the server would size its cache for most of the machine's memory.
    command += ["--continuous-batching", "--cb-num-blocks=32", "--cb-max-batch-tokens=512"]

    def stream(request: Request) -> AsyncIterator[Sequence[int]]:
        config = {"do_sample": True, "eos_token_id": -1, "max_new_tokens": request.tokens}
        body = {
            "model": str(folder),
            "prompt": tokenizer.decode(request.prompt),
            "max_tokens": request.tokens,
            "generation_config": json.dumps({**config, **request.sampling}),
            "stream_options": {"include_usage": True},
        }
        return _counted(_events(port, "/v1/completions", body))

    async with running(command, partial(_succeeds, port, "GET /health")) as process:
        yield Server("transformers serve --continuous-batching", process, port, stream)


def _completion(request: Request) -> dict[str, Any]:
    body = {"prompt": request.prompt, "max_tokens": request.tokens, "ignore_eos": True}
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    return {**body, **request.sampling}


async def _succeeds(port: int, request: str) -> bool:
    lines = [line async for line in http_lines(port, request)]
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
