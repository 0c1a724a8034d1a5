"""Measure Tokenwire against `llama-server` at its best flags, and against OpenVINO GenAI."""

import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from pathlib import Path

from benchmarks import llama_flags, servers
from benchmarks.isolation import in_new_process
from benchmarks.llama_pool import LlamaPool
from benchmarks.models import MODELS, model_file, model_folder
from benchmarks.report import LLAMA, ON_LLAMA_CPP, OURS, WITHOUT_PREFIXES, Report
from benchmarks.rounds import TRIAL_ROUND, alternate, run_round, warm_up
from benchmarks.servers import Server
from benchmarks.workloads import WORKLOADS, Figure
from tools.artifacts import hub_model, llama_cpp_program, openvino_model
from tools.workspace import say

_TRIAL_MODEL = MODELS["360m"]
_FIRST_START, _LATER_START = "first start", "later start"


async def find_best_flags(name: str, threads: int) -> None:
    """Try the candidate flags for a workload on the smaller model, and remember the best."""
    async with aclosing(LlamaPool(_TRIAL_MODEL, "q8_0", threads)) as pool:
        best = await llama_flags.run_trial(name, partial(pool.try_flags, name))
    llama_flags.remember(name, threads, best)


async def compare_int8(report: Report, names: Sequence[str], *, with_llama_cpp: bool) -> None:
    model, threads = report.model, report.threads
    best = {name: llama_flags.recall(name, threads) for name in names}
    launches = [_ours(report, hub_model(model), "--quantize=int8", "--device=cpu")]
    launches.append(servers.openvino(openvino_model(model, "int8"), threads))
    if with_llama_cpp:
        flags = ("--backend=llama-cpp", "--threads", threads)
        launches.append(servers.tokenwire(model_file(model, "q8_0"), *flags, name=ON_LLAMA_CPP))
    await _compare(report, launches, LlamaPool(model, "q8_0", threads), best)
    report.limits = speed_limits(model, threads, names)


async def compare_on_one_file(report: Report, names: Sequence[str]) -> None:
    """Give both servers the same Q4_K_M file and KV cache, and neither any speculation."""
    model, threads = report.model, report.threads
    arguments = model_file(model, "q4_k_m"), "--no-speculation", "--cache-tokens=8192"
    launches = [_ours(report, *arguments)]
    if model in MODELS.values():
        launches.append(servers.openvino(openvino_model(model, "int4"), threads))
    pool, best = LlamaPool(model, "q4_k_m", threads), {}

    async def try_flags(name: str, flags: str) -> dict[Figure, float]:
        await pool.keep_only([flags])
        figures = await pool.try_flags(name, flags)
        report.add_peak(await pool.server(flags))
        return figures

    async with aclosing(pool):
        for name in names:
            candidates = llama_flags.without_speculation(name)
            best[name] = await llama_flags.run_trial(name, partial(try_flags, name), candidates)
    await _compare(report, launches, pool, best)
    # `llama-server` runs with `-cram 0`, and so keeps no prompt beyond its slots.
    flags = ("--no-prefix-cache", "--threads", threads)
    async with servers.tokenwire(*arguments, *flags, name=WITHOUT_PREFIXES) as server:
        for name in names:
            await run_round(server, model, name, TRIAL_ROUND)
        report.add_peak(server)


async def _compare(
    report: Report,
    launches: Sequence[AbstractAsyncContextManager[Server]],
    pool: LlamaPool,
    best: Mapping[str, dict[Figure, str]],
) -> None:
    """Fill the report one workload at a time, so that a run that is cut leaves whole rows."""
    model, names = report.model, list(best)
    llama_cpp_program("llama-server")  # Nothing may be built while a start is being timed.
    async with AsyncExitStack() as stack:
        started = [await warm_up(await stack.enter_async_context(each), model) for each in launches]
        await stack.enter_async_context(aclosing(pool))
        for index, name in enumerate(names):
            await pool.keep_only([flags for n in names[index:] for flags in best[n].values()])
            baselines = [await pool.server(flags) for flags in dict.fromkeys(best[name].values())]
            others = (s for s in started if WORKLOADS[name].work or s.name != servers.OPENVINO)
            taking_part = [*others, *baselines]
            report.add_rows(await alternate(taking_part, model, name, report.rounds), best[name])
            for server in taking_part:
                report.add_peak(server)
            report.ready_seconds[_LATER_START].setdefault(LLAMA, baselines[0].process.ready_seconds)


@asynccontextmanager
async def _ours(report: Report, *arguments: object) -> AsyncIterator[Server]:
    """Time a start on an empty compile cache, then start again on the warm one and serve."""
    with tempfile.TemporaryDirectory() as folder:
        # torch keeps some compiled code in the temporary folder, so that must start empty too.
        variables = (f"TOKENWIRE_COMPILE_CACHE={folder}/compiled", f"TMPDIR={folder}")
        command = ("env", *variables, *servers.TOKENWIRE)
        arguments = (*arguments, "--threads", report.threads)
        async with servers.tokenwire(*arguments, command=command, name=OURS) as cold:
            report.ready_seconds[_FIRST_START] = {OURS: cold.process.ready_seconds}
            report.add_peak(cold)
        async with servers.tokenwire(*arguments, command=command, name=OURS) as warm:
            report.ready_seconds[_LATER_START] = {OURS: warm.process.ready_seconds}
            say(warm.process.startup_log)
            yield warm


def speed_limits(model: str, threads: int, names: Sequence[str]) -> dict[Figure, float]:
    """Return the tokens per second that the int8 matrix products alone would allow."""
    works = {WORKLOADS[n].figures[0]: work for n in names if (work := WORKLOADS[n].work)}
    steps = sorted({step for work in works.values() for step in work.steps})
    if not steps:
        return {}
    times = in_new_process(_time_products, model_folder(model), threads, steps)
    seconds = dict(zip(steps, times, strict=True))
    return {
        figure: work.counted_tokens / sum(seconds[step] for step in work.steps)
        for figure, work in works.items()
    }


def _time_products(folder: Path, threads: int, steps: Sequence[tuple[int, int]]) -> list[float]:
    from benchmarks.limit import product_seconds

    return product_seconds(folder, threads, steps)
