"""Time each feature beside its limit, which is a call without it, and beside `llama-server`."""

import io
import random
import shlex
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from fnmatch import fnmatchcase
from functools import cache, partial
from statistics import median
from typing import Any, NamedTuple

from benchmarks import servers
from benchmarks.feature_calls import (
    Call,
    Json,
    counting,
    generation,
    image_part,
    milliseconds,
    reranking,
    scoring,
)
from benchmarks.models import load_tokenizer, model_file, model_folder
from benchmarks.tables import describe_run, format_median, format_ratios, print_table
from benchmarks.texts import Texts
from benchmarks.wire import HOST
from tools.artifacts import RERANKER, TEST_MODEL, VISION_MODEL, gguf_mmproj, llama_cpp_source
from tools.ports import free_port
from tools.workspace import say

_GRPC, _HTTP, _LIMIT, _LLAMA = _TIMES = "gRPC", "HTTP", "the limit", "llama-server"
_RATIOS = ((_GRPC, _LIMIT), (_LLAMA, _HTTP))
_MIN_MILLISECONDS = 300  # A shorter call is repeated for this long, and its median counts.
_tokenizer = cache(partial(load_tokenizer, TEST_MODEL))


class _Row(NamedTuple):
    name: str
    call: Call
    limit: Call | None = None  # It goes over gRPC.
    on_llama: bool = True


async def measure(threads: int, rounds: int, patterns: Sequence[str] = ("*",)) -> None:
    """Measure the rows whose names match one of `patterns`."""
    tables = [
        ("hybrid", "-np 1 -c 2048", [*_sampling_rows(1, 32), *_scoring_rows()]),
        ("hybrid", "-np 16 -c 8192 -kvu", [*_sampling_rows(16, 12), *_choice_rows()]),
        (TEST_MODEL, "-np 1 -c 8192", [*_tool_rows(), *_chat_rows()]),
        (RERANKER, "--reranking -np 4 -c 2048 -b 512 -ub 512", [*_reranking_rows()]),
        (VISION_MODEL, "-np 1 -c 4096", [*_image_rows()]),
    ]
    names = [row.name for *_, rows in tables for row in rows]
    if not (wanted := {name for name in names for each in patterns if fnmatchcase(name, each)}):
        raise ValueError(f"no row matches {', '.join(patterns)}; the rows are {'; '.join(names)}")
    for model, llama_flags, rows in tables:
        if chosen := [row for row in rows if row.name in wanted]:
            await _table(model, llama_flags, chosen, threads, rounds)


def _sampling_rows(callers: int, tokens: int) -> Iterator[_Row]:
    call = partial(generation, _story(4), tokens, callers=callers)
    top_p: Json = {"top_k": 0, "min_p": 0, "top_p": 0.95}
    for name, feature in {
        "logprobs, 20 alternatives": call(logprobs=20),
        "penalties": call(repetition_penalty=1.1, frequency_penalty=0.3, presence_penalty=0.3),
        # Random weights give nearly equal logits, which a low temperature spreads as training does.
        "top-p alone, peaked": call(**top_p, temperature=0.15),
        "top-p alone, flat": call(**top_p, temperature=1),
        "top-k under a cached grammar of digits": call(grammar="root ::= [0-9]{99}", cached=True),
    }.items():
        yield _Row(f"{name}, {callers} at once", feature, call())


def _scoring_rows() -> Iterator[_Row]:
    """Their limit is one prompt of as many tokens. llama-server scores no prompt."""
    for tokens in (32, 512):
        call = partial(generation, _story(tokens), 1)
        yield _Row(f"logprobs of a {tokens}-token prompt", call(prompt_logprobs=5), call(), False)
    for count, tokens in ((4, 1), (32, 8)):
        candidates = [_text(3 * tokens + 8, number).partition(" ")[2] for number in range(count)]
        candidates = [" " + " ".join(text.split()[:tokens]) for text in candidates]
        added = sum(len(_tokenizer().encode(text)) for text in candidates)
        scores, limit = scoring(_story(128), candidates), generation(_story(128 + added), 1)
        yield _Row(
            f"`Score`, {count} candidates of {tokens} word{'s' * (tokens > 1)}",
            scores,
            limit,
            False,
        )


def _choice_rows() -> Iterator[_Row]:
    """The limit has the same decodes, and as much prefill divided among its callers."""
    for count, tokens in ((4, 32), (16, 512)):
        call = generation(_story(tokens), 12, n=count)
        limit = generation(_story(tokens // count), 12, callers=count)
        yield _Row(f"`n` of {count}, {tokens}-token prompt", call, limit)


def _tool_rows() -> Iterator[_Row]:
    """The prompt is cached, as an agent's is. The limit is the same prompt with no grammar."""
    field = {"type": "string", "description": "What the traveller has said about it."}
    names = ("origin", "destination", "first_day", "last_day", "budget", "remarks")
    schema = {"type": "object", "properties": dict.fromkeys(names, field), "required": names}
    for count in (1, 24):
        functions = [
            {"name": f"book_{i}", "description": _text(20, i), "parameters": schema}
            for i in range(count)
        ]
        tools = [{"type": "function", "function": function} for function in functions]
        call, limit = (
            generation(_chat(1, 20) | {"tools": tools, "tool_choice": choice}, 24, cached=True)
            for choice in ("required", "auto")
        )
        yield _Row(f"tools, one of {count} required", call, limit)


def _chat_rows() -> Iterator[_Row]:
    """Their limits get a text, or ids, in place of the messages."""
    for tokens in (20, 400):
        chat = _chat(100, tokens)
        text = "\n".join(f"<|im_start|>{m['role']}\n{m['content']}" for m in chat["messages"])
        name = f"chat of 100 turns, {tokens} tokens a message, rendered and counted"
        yield _Row(name, counting(chat), counting(text))
    call = partial(generation, tokens=1, cached=True)
    yield _Row("chat of 100 turns, cached, first token", call(_chat(100, 20)), call(_story(5000)))


def _reranking_rows() -> Iterator[_Row]:
    for count, tokens in ((4, 32), (64, 200)):
        texts = [_text(tokens, number) for number in range(count)]
        yield _Row(f"reranking, {count} texts of {tokens} tokens", reranking(_text(12), texts))


def _image_rows() -> Iterator[_Row]:
    """The model cuts both into 5 tiles. The limit is a text of as many tokens."""
    from PIL import Image

    for size, cached in (((640, 160), False), ((6400, 1600), False), ((6400, 1600), True)):
        noise = Image.frombytes("RGB", (640, 160), random.Random(0).randbytes(640 * 160 * 3))
        noise.resize(size).save(jpeg := io.BytesIO(), "JPEG")
        parts = [image_part(jpeg.getvalue()), {"type": "text", "text": "What is this?"}]
        call = partial(generation, tokens=1, cached=cached)
        name = f"image of {size[0]} by {size[1]}{', cached' * cached}, first token"
        yield _Row(
            name, call({"messages": [{"role": "user", "content": parts}]}), call(_story(350))
        )


def _story(tokens: int, number: int = 0) -> list[int]:
    return Texts(_tokenizer(), "features", number).story(tokens)


def _text(tokens: int, number: int = 0) -> str:
    return _tokenizer().decode(_story(tokens, number))


def _chat(turns: int, tokens: int) -> Json:
    roles = enumerate(["user", *["assistant", "user"] * (turns - 1)])
    return {"messages": [{"role": role, "content": _text(tokens, i)} for i, role in roles]}


def _arguments(model: str) -> tuple[list[Any], list[Any]]:
    """Return Tokenwire's model and flags, and llama-server's."""
    if model == "hybrid":
        file, our_order = model_file(model, "q4_k_m"), "penalties;top_k;temperature;top_p;min_p"
        return [file], [file, "--samplers", our_order]
    file = model_file(model, "q8_0")
    if model == TEST_MODEL:
        template = llama_cpp_source() / "models/templates/Qwen-Qwen3-0.6B.jinja"
        return [file, "--chat-template", template], [file, "--chat-template-file", template]
    mmproj = ["--mmproj", gguf_mmproj("q8_0")] if model == VISION_MODEL else []
    return [model_folder(model), "--quantize=int8"], [file, *mmproj]


async def _table(model: str, flags: str, rows: list[_Row], threads: int, rounds: int) -> None:
    ours, (file, *theirs) = _arguments(model)
    ports, flags = {_HTTP: free_port()}, f"{flags} -cram 0"
    # Drafts would be accepted more often in some rows than in their limits.
    ours += ["--no-speculation", "--device=cpu", f"--threads={threads}", "--max-concurrent=16"]
    async with AsyncExitStack() as stack:
        start = servers.tokenwire(*ours, f"--http-listen={HOST}:{ports[_HTTP]}")
        ports[_GRPC] = ports[_LIMIT] = (await stack.enter_async_context(start)).port
        if any(row.on_llama for row in rows):
            all_flags = f"{flags} {shlex.join(map(str, theirs))}"
            start = servers.llama_server(file, threads, all_flags)
            ports[_LLAMA] = (await stack.enter_async_context(start)).port
        if model == "hybrid":
            # The first use of each recurrent state's memory costs more than most features do.
            warm_up = generation(_story(4), 1, callers=16)
            for _ in range(6):
                await milliseconds(ports[_GRPC], warm_up, over_http=False)
        cells = [[row.name, *await _cells(row, ports, rounds)] for row in rows]
    print_table(
        f"Milliseconds for a call on {describe_run(model, threads, rounds)}; llama-server {flags}",
        ["feature", *_TIMES, *(f"{above} over {below}" for above, below in _RATIOS)],
        cells,
    )


async def _cells(row: _Row, ports: dict[str, int], rounds: int) -> list[str]:
    over_http = row.call if row.call.path else None
    on_llama = over_http if row.on_llama else None
    calls = {_GRPC: row.call, _HTTP: over_http, _LIMIT: row.limit, _LLAMA: on_llama}
    timers = {
        name: partial(milliseconds, ports[name], call, over_http=name in (_HTTP, _LLAMA))
        for name, call in calls.items()
        if call
    }
    if row.call.cached:
        for timer in timers.values():
            await timer()
    times: dict[str, list[float]] = {name: [] for name in timers}
    for number in range(rounds):
        for name in list(timers)[:: -1 if number % 2 else 1]:
            repeats = list[float]()
            while sum(repeats) < _MIN_MILLISECONDS:
                repeats.append(await timers[name]())
            times[name].append(median(repeats))
        say(f"{row.name}: {', '.join(f'{name} {ms[-1]:.1f}' for name, ms in times.items())}")
    ratios = (
        [a / b for a, b in zip(times.get(above, ()), times.get(below, ()), strict=False)]
        for above, below in _RATIOS
    )
    medians = (format_median(times[name]) if name in times else "" for name in _TIMES)
    return [*medians, *(format_ratios(each) if each else "" for each in ratios)]
