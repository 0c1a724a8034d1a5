"""Send the cases to each server, count the right answers, and record where the servers differ."""

import asyncio
import json
import shlex
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

from benchmarks import servers
from benchmarks.accuracy.cases import Case, Json
from benchmarks.models import short_name
from benchmarks.report import ON_LLAMA_CPP
from benchmarks.tables import print_table
from benchmarks.wire import HOST, http_lines
from tools.artifacts import gguf_model, hub_model
from tools.ports import free_port
from tools.workspace import CACHE, say

# This is the default number of slots of llama-server.
_MAX_REQUESTS_AT_ONCE = 4
TOOLS_TEMPLATE = Path(__file__).with_name("smollm2_tools.jinja")

_Chat: TypeAlias = Callable[[Json], Awaitable[Json]]


@dataclass(frozen=True)
class Answer:
    """A graded response. If the request failed, `message` is the error."""

    right: bool
    finish_reason: str
    prompt_tokens: int
    message: Json


@asynccontextmanager
async def _llama_server(model: str, threads: int) -> AsyncIterator[_Chat]:
    """Run `llama-server` with the two aids without which it would lose tool calls unfairly.

    With SmolLM2's own template, it neither shows the tools nor parses a call. It also takes a
    named `tool_choice` for "auto". Such a case offers one tool, so "required" means the same.
    """
    flags = shlex.join(["--chat-template-file", str(TOOLS_TEMPLATE)])
    async with servers.llama_server(gguf_model("q8_0", model), threads, flags) as server:

        async def chat(request: Json) -> Json:
            if isinstance(request.get("tool_choice"), dict):
                request = request | {"tool_choice": "required"}
            return await _chat(server.port, request)

        yield chat


@asynccontextmanager
async def _tokenwire(model: Path, threads: int, *flags: str) -> AsyncIterator[_Chat]:
    port = free_port()
    async with servers.tokenwire(
        model, f"--threads={threads}", f"--http-listen={HOST}:{port}", *flags
    ):
        yield partial(_chat, port)


def _on_llama_cpp(model: str, threads: int) -> AbstractAsyncContextManager[_Chat]:
    return _tokenwire(gguf_model("q8_0", model), threads, "--backend=llama-cpp")


def _on_the_file(model: str, threads: int) -> AbstractAsyncContextManager[_Chat]:
    return _tokenwire(gguf_model("q8_0", model), threads, "--backend=transformers")


def _int8(model: str, threads: int) -> AbstractAsyncContextManager[_Chat]:
    return _tokenwire(hub_model(model), threads, "--quantize=int8", "--device=cpu")


SERVERS = {
    "llama-server": ("llama-server", _llama_server),
    "llama-cpp": (ON_LLAMA_CPP, _on_llama_cpp),
    "gguf": ("Tokenwire on the file", _on_the_file),
    "int8": ("Tokenwire int8", _int8),
}


async def measure(model: str, names: Sequence[str], cases: Sequence[Case], threads: int) -> None:
    """Print one model's table. The servers run one after another."""
    answers = {}
    for label, launch in (SERVERS[name] for name in names):
        async with launch(model, threads) as chat:
            answers[label] = await _answer_all(chat, cases)
        right = sum(answer.right for answer in answers[label])
        say(f"{short_name(model)}, {label}: {right} of {len(cases)} right")
    totals = Counter(case.kind for case in cases)
    kinds = [f"{kind} ({count})" for kind, count in totals.items()]
    print_table(
        f"Right answers on {short_name(model)}, greedy",
        ["server", f"all ({len(cases)})", *kinds, "cut", "errors", "prompt tokens"],
        ([label, *_figures(cases, each)] for label, each in answers.items()),
    )
    _write_answers(CACHE / "accuracy" / short_name(model), cases, answers)


async def _chat(port: int, request: Json) -> Json:
    lines = [line async for line in http_lines(port, "POST /v1/chat/completions", request)]
    response: Json = json.loads(b"".join(lines).partition(b"\r\n\r\n")[2])
    return response


async def _answer_all(chat: _Chat, cases: Sequence[Case]) -> list[Answer]:
    slots = asyncio.Semaphore(_MAX_REQUESTS_AT_ONCE)

    async def answer(case: Case) -> Answer:
        async with slots:
            response = await chat(case.request)
        if "error" in response:
            return Answer(False, "error", 0, response["error"])
        (choice,), prompt_tokens = response["choices"], response["usage"]["prompt_tokens"]
        message = choice["message"]
        return Answer(case.accepts(message), choice["finish_reason"], prompt_tokens, message)

    return await asyncio.gather(*map(answer, cases))


def _figures(cases: Sequence[Case], answers: Sequence[Answer]) -> list[str]:
    right = Counter[str]()
    for case, answer in zip(cases, answers, strict=True):
        right[case.kind] += answer.right
    endings = Counter(answer.finish_reason for answer in answers)
    prompt_tokens = sum(answer.prompt_tokens for answer in answers)
    counts = (right.total(), *right.values(), endings["length"], endings["error"], prompt_tokens)
    return [f"{count:,}" for count in counts]


def _write_answers(
    folder: Path, cases: Sequence[Case], answers: Mapping[str, Sequence[Answer]]
) -> None:
    """Write the cases that only some servers got right, and those that none did."""
    differing, missed = Json(), Json()
    for case, *row in zip(cases, *answers.values(), strict=True):
        if not all(answer.right for answer in row):
            entry = {"question": case.request["messages"][0]["content"], "expected": case.expected}
            entry |= dict(zip(answers, map(asdict, row), strict=True))
            (differing if any(answer.right for answer in row) else missed)[case.name] = entry
    folder.mkdir(parents=True, exist_ok=True)
    for name, entries in (("differences.json", differing), ("missed_by_all.json", missed)):
        text = json.dumps(entries, indent=2, ensure_ascii=False)
        (folder / name).write_text(f"{text}\n", encoding="utf-8")
        say(f"{folder / name} has {len(entries)} of the cases")
