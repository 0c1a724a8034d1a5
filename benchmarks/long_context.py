"""Measure speed behind a long history, and what the 8-bit KV cache costs in accuracy there."""

from collections.abc import Iterable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks import divergence, quality, servers
from benchmarks.calls import Request, Response
from benchmarks.divergence import LONG_TEXTS
from benchmarks.isolation import in_new_process
from benchmarks.models import load_tokenizer, model_file, short_name
from benchmarks.rounds import TRIAL_ROUND
from benchmarks.servers import Server
from benchmarks.tables import describe_run, format_median, format_ratios, print_table
from benchmarks.texts import Texts
from tools.workspace import say

_SHAPE = "qwen3-0.6b"
_PREFILL_TOKENS, _ANSWER_TOKENS = 512, 33
# llama-server takes minutes to read a whole history, so its flags are tried on this part of one.
_TRIAL_SHARE = 0.2
_CACHE_FLAGS = ("-fa on", "-fa off", "-fa on -ctk q8_0 -ctv q8_0", "-fa off -ctk q8_0")
_PREFILL_FLAGS = ("-ub 128", "-ub 256")


class _Speeds(NamedTuple):
    """Tokens a second."""

    prefill: float
    decode: float


async def measure(threads: int, rounds: int, history: int = 16_000) -> None:
    file = model_file(_SHAPE, "q4_k_m")
    best = await _best_flags(file, threads, int(history * _TRIAL_SHARE))
    # A random model can repeat itself, and its drafts would then be accepted too often.
    flags = "--threads", threads, "--no-speculation"
    launches = [
        servers.tokenwire(file, *flags),
        servers.tokenwire(file, *flags, "--kv-dtype=float16", name="Tokenwire, float16"),
        *(servers.llama_server(file, threads, _one_slot(history, f)) for f in dict.fromkeys(best)),
    ]
    async with AsyncExitStack() as stack:
        started = [await _fill(await stack.enter_async_context(each), history) for each in launches]
        results: dict[str, list[_Speeds]] = {server.name: [] for server in started}
        for number in range(rounds):
            first = number % len(started)
            for server in (*started[first:], *started[:first]):
                results[server.name].append(await _run_round(server, history, number + 1))
    ours, halves, *baselines = results.values()
    rows = []
    for index, figure in enumerate(_Speeds._fields):
        theirs = baselines[index % len(baselines)]
        speeds = [[each[index] for each in own] for own in (ours, halves, theirs)]
        ratios = ([a / b for a, b in zip(speeds[0], other, strict=True)] for other in speeds[1:])
        cells = *map(format_median, speeds), *map(format_ratios, ratios), f"`{best[index]}`"
        rows.append([f"{figure}, tokens/s", *cells])
    print_table(
        f"Behind {history:,} tokens, on Q4_K_M: {describe_run(_SHAPE, threads, rounds)}",
        [
            *("figure", "Tokenwire", "`--kv-dtype float16`", "llama-server"),
            *("ratio to float16", "ratio to llama-server", "its flags"),
        ],
        rows,
    )


async def _best_flags(file: Path, threads: int, history: int) -> tuple[str, str]:
    """Return llama-server's best flags for a prefill, and for a decode."""
    tried: dict[str, _Speeds] = {}

    async def attempt(candidates: Iterable[str]) -> None:
        for flags in candidates:
            async with servers.llama_server(file, threads, _one_slot(history, flags)) as server:
                tried[flags] = await _run_round(await _fill(server, history), history, TRIAL_ROUND)

    await attempt(_CACHE_FLAGS)
    leader, decode = (max(tried, key=lambda flags: tried[flags][index]) for index in (0, 1))
    await attempt(f"{leader} {addition}" for addition in _PREFILL_FLAGS)
    prefill = max(tried, key=lambda flags: tried[flags].prefill)
    # Those additions do not change a decode, so one server may do for both.
    return prefill, prefill if decode == leader else decode


def _one_slot(history: int, flags: str) -> str:
    return f"-np 1 -c {history + 2 * _PREFILL_TOKENS} -cram 0 {flags}"


def _story(tokens: int, name: str, number: int = TRIAL_ROUND) -> list[int]:
    return Texts(load_tokenizer(_SHAPE), name, number).story(tokens)


async def _fill(server: Server, history: int) -> Server:
    """Put the history into the server's prefix cache, where each round finds it."""
    response = await Response().read(server.stream, Request(_story(history, "history"), 1))
    say(f"{server.name}: read {history:,} tokens in {response.arrivals[0]:.0f} s")
    return server


async def _run_round(server: Server, history: int, number: int) -> _Speeds:
    prompt = _story(history, "history") + _story(_PREFILL_TOKENS, "question", number)
    arrivals = (await Response().read(server.stream, Request(prompt, _ANSWER_TOKENS))).arrivals
    first, last = arrivals[0], arrivals[-1]
    speeds = _Speeds(_PREFILL_TOKENS / first, (_ANSWER_TOKENS - 1) / (last - first))
    say(f"{server.name}: prefill {speeds.prefill:.1f}, decode {speeds.decode:.1f}")
    return speeds


def measure_divergence(models: Iterable[str], threads: int) -> None:
    """Compare the two caches beside int8 weights, and beside those of a Q4_K_M file.

    A file is compared with its own weights in float32, since their rounding would hide the cache's.
    """
    rows = []
    for model in models:
        for kind in ("", "q4_k_m"):
            reference = in_new_process(
                divergence.reference_logprobs, model, kind, LONG_TEXTS, threads
            )
            arguments = model, kind, LONG_TEXTS, reference, threads
            halves, integers = (
                in_new_process(quality.our_divergence, *arguments, kv_dtype)
                for kv_dtype in ("float16", "int8")
            )
            figures = f"{halves:.5f}", f"{integers:.5f}", f"{integers / halves:.2f}"
            rows.append([short_name(model), kind.upper() or "int8", *figures])
    print_table(
        f"Mean KL divergence from float32, over texts of {LONG_TEXTS.tokens:,} tokens",
        ["model", "weights", "float16 cache", "int8 cache", "ratio (lower is better)"],
        rows,
    )
