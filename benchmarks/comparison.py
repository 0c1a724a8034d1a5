"""Measure Tokenwire int8 against `llama-server` at its best flags, and against OpenVINO GenAI."""

import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from pathlib import Path

from benchmarks import llama_flags, servers
from benchmarks.isolation import in_new_process
from benchmarks.llama_pool import LlamaPool
from benchmarks.models import MODELS, model_folder
from benchmarks.report import INT8, ON_LLAMA_CPP, Report
from benchmarks.rounds import alternate, warm_up
from benchmarks.servers import Server
from benchmarks.workloads import WORKLOADS, Figure
from tools.artifacts import gguf_model, hub_model, llama_cpp_program, openvino_model
from tools.workspace import say

_TRIAL_MODEL = MODELS["360m"]


async def find_best_flags(name: str, threads: int) -> None:
    """Try the candidate flags for a workload on the smaller model, and remember the best."""
    async with aclosing(LlamaPool(_TRIAL_MODEL, threads)) as pool:
        best = await llama_flags.run_trial(name, partial(pool.try_flags, name))
    llama_flags.remember(name, threads, best)


async def compare(report: Report, names: Sequence[str], *, with_llama_cpp: bool) -> None:
    """Fill the report one workload at a time, so that a run that is cut leaves whole rows."""
    model, threads = report.model, report.threads
    best = {name: llama_flags.recall(name, threads) for name in names}
    # Nothing may be built or converted while a start is being timed.
    gguf, exported = gguf_model("q8_0", model), openvino_model(model)
    llama_cpp_program("llama-server")
    async with AsyncExitStack() as stack:
        launches = [_int8_server(report), servers.openvino(exported, threads)]
        if with_llama_cpp:
            launches.append(servers.tokenwire(gguf, "--threads", threads, name=ON_LLAMA_CPP))
        started = [await warm_up(await stack.enter_async_context(each), model) for each in launches]
        int8, openvino, *others = started
        pool = await stack.enter_async_context(aclosing(LlamaPool(model, threads)))
        for index, name in enumerate(names):
            await pool.keep_only([flags for n in names[index:] for flags in best[n].values()])
            baselines = [await pool.server(flags) for flags in dict.fromkeys(best[name].values())]
            taking_part = [int8, *baselines, *others]
            if WORKLOADS[name].work:
                taking_part.append(openvino)
            report.add_rows(await alternate(taking_part, model, name, report.rounds), best[name])
            for server in taking_part:
                report.add_peak(server)
    report.limits = speed_limits(model, threads, names)


@asynccontextmanager
async def _int8_server(report: Report) -> AsyncIterator[Server]:
    """Time a start on an empty compile cache, then start again on the warm one and serve."""
    with tempfile.TemporaryDirectory() as folder:
        # torch keeps some compiled code in the temporary folder, so that must start empty too.
        variables = (f"TOKENWIRE_COMPILE_CACHE={folder}/compiled", f"TMPDIR={folder}")
        launch = partial(
            servers.tokenwire,
            hub_model(report.model),
            *("--quantize=int8", "--device=cpu", "--threads", report.threads),
            command=("env", *variables, *servers.TOKENWIRE),
            name=INT8,
        )
        async with launch() as cold:
            report.ready_seconds["an empty"] = cold.process.ready_seconds
            say(f"{INT8}: ready in {cold.process.ready_seconds:.1f} s on an empty compile cache")
            report.add_peak(cold)
        async with launch() as warm:
            report.ready_seconds["a warm"] = warm.process.ready_seconds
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
