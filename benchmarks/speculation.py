"""Measure drafts from a model, on real questions whose answers do not repeat themselves."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import servers
from benchmarks.calls import GREEDY, SAMPLED, Request, at_once
from benchmarks.llama_pool import LlamaPool
from benchmarks.models import MODELS, load_tokenizer, model_file, model_folder
from benchmarks.rounds import TRIAL_ROUND, warm_up
from benchmarks.servers import Server
from benchmarks.tables import describe_run, format_median, format_ratios, print_table
from benchmarks.texts import Texts
from tools.workspace import say

_MODEL, _DRAFT, _USELESS = MODELS["1.7b"], MODELS["135m"], "smollm2-135m"
_QUESTIONS = Path(__file__).with_name("questions.txt").read_text(encoding="utf-8").splitlines()
_NONE, _NGRAMS, _WITH_DRAFT, _WITH_USELESS = "none", "n-grams", "135M", "a useless model"
_ONE_SLOT = "-np 1 -c 2048 -cram 0 --load-mode none"
_LLAMA_DRAFTS = ((2, 0), (3, 0), (3, 0.6), (8, 0.75))  # These are the most tokens and least chance.


class _Load(NamedTuple):
    streams: int
    bursts: int
    tokens: int
    sampling: Mapping[str, Any]

    def __str__(self) -> str:
        how = "greedy" if self.sampling is GREEDY else "sampled"
        return f"{self.streams} stream{'s' * (self.streams > 1)}, {how}"


_ALONE = _Load(1, 3, 128, GREEDY), _Load(1, 3, 128, SAMPLED)
_LOADS = (*_ALONE, _Load(4, 1, 96, SAMPLED), _Load(16, 1, 48, SAMPLED))


async def measure(threads: int, rounds: int) -> None:
    await _compare("Q4_K_M", threads, rounds)
    await _compare("int8", threads, rounds)


async def _compare(weights: str, threads: int, rounds: int) -> None:
    is_gguf = weights != "int8"
    model, draft, useless = (
        model_file(each, "q4_k_m") if is_gguf else model_folder(each)
        for each in (_MODEL, _DRAFT, _USELESS)
    )
    common = [f"--threads={threads}", "--device=cpu", *["--quantize=int8"] * (not is_gguf)]
    choices: dict[str, list[object]] = {_NONE: ["--no-speculation"], _NGRAMS: []}
    choices |= {_WITH_DRAFT: ["--draft-model", draft], _WITH_USELESS: ["--draft-model", useless]}
    async with AsyncExitStack() as stack:
        ours = []
        for name, flags in choices.items():
            launch = servers.tokenwire(model, *common, *flags, name=name)
            ours.append(await warm_up(await stack.enter_async_context(launch), _MODEL))
        pool = await stack.enter_async_context(aclosing(LlamaPool(_MODEL, "q4_k_m", threads)))
        rows = []
        for load in _LOADS:
            llama = [await _best_llama(pool, draft, load)] if is_gguf and load in _ALONE else []
            rates = await _alternate([*ours, *llama], load, rounds)
            row = [str(load), format_median(rates[_NONE]), format_median(rates[_WITH_DRAFT])]
            row += [_ratios(rates[name], rates[_NONE]) for name in list(choices)[1:]]
            for name in (each.name for each in llama):
                row += [format_median(rates[name]), _ratios(rates[_WITH_DRAFT], rates[name])]
                row.append(f"`{name.replace(str(draft), '135M')}`")
            rows.append(row)
    header = ["load", "no speculation, tokens/s", f"with {_WITH_DRAFT}, tokens/s"]
    header += [f"{name}, times none" for name in list(choices)[1:]]
    header += ["llama-server, tokens/s", "times llama-server", "its best flags"] * is_gguf
    title = f"Speculation in {weights}: {describe_run(_MODEL, threads, rounds)}"
    print_table(title, header, [row + [""] * (len(header) - len(row)) for row in rows])


async def _best_llama(pool: LlamaPool, draft: Path, load: _Load) -> Server:
    """Try `llama-server` with no speculation, with n-grams and with the same draft model."""
    drafting = f"--spec-type draft-simple -md {draft} --spec-draft-n-max"
    choices = [f"{drafting} {most} --spec-draft-p-min {least}" for most, least in _LLAMA_DRAFTS]
    rates: dict[str, float] = {}

    async def try_flags(flags: str) -> str:
        await pool.keep_only([flags])
        rates[flags] = await _rate(await pool.server(flags), load._replace(bursts=2), TRIAL_ROUND)
        return max(rates, key=rates.__getitem__)

    for choice in ("", "--spec-type ngram-simple", *choices):
        best = await try_flags(f"{_ONE_SLOT} {choice}".strip())
    return await pool.server(await try_flags(f"{best} -fa off"))


async def _alternate(taking_part: Sequence[Server], load: _Load, rounds: int) -> dict[str, Any]:
    rates: dict[str, list[float]] = {server.name: [] for server in taking_part}
    for number in range(1, rounds + 1):
        first = number % len(taking_part)
        for server in (*taking_part[first:], *taking_part[:first]):
            rates[server.name].append(await _rate(server, load, number))
    return rates


async def _rate(server: Server, load: _Load, number: int) -> float:
    """Return the tokens a second of one round, prefill included. No answer helps another."""
    texts, count = Texts(load_tokenizer(_MODEL), str(load), number), load.streams * load.bursts
    first = (2 * number + (load.sampling is GREEDY)) * count
    questions = (_QUESTIONS[index % len(_QUESTIONS)] for index in range(first, first + count))
    requests = [
        Request(texts.question(texts.encode(question)), load.tokens, sampling, salt=salt)
        for index, question in enumerate(questions)
        for sampling, salt in [({**load.sampling, "seed": number + 1}, f"{load} {number} {index}")]
    ]
    started = time.perf_counter()
    for start in range(0, count, load.streams):
        await at_once(server.stream, requests[start : start + load.streams])
    rate = count * load.tokens / (time.perf_counter() - started)
    say(f"round {number}, {load}: {rate:.1f} tokens/s ({server.name})")
    return rate


def _ratios(ours: Sequence[float], baseline: Sequence[float]) -> str:
    return format_ratios([a / b for a, b in zip(ours, baseline, strict=True)])
