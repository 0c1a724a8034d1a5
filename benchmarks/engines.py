"""Compare plain text on floating-point weights: between types, and with other servers."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import TypeAlias

from benchmarks import servers
from benchmarks.calls import Request
from benchmarks.models import MODELS
from benchmarks.rounds import alternate, warm_up
from benchmarks.tables import describe_run, format_median, format_ratios, print_table
from tools.artifacts import TEST_MODEL, hub_model
from tools.engine_environments import VLLM_VARIABLES, engine_python

_Launch: TypeAlias = AbstractAsyncContextManager[servers.Server]
# vLLM's worker spins for a second after its last step, on the cores that the other server uses.
_VLLM_SPIN_SECONDS = 1.5


async def floats(threads: int, rounds: int) -> None:
    """Compare bfloat16 with float32. 16 streams are slow, so they run once."""
    model = MODELS["360m"]
    arguments = (hub_model(model), "--threads", threads, "--device=cpu")
    launches = [
        servers.tokenwire(*arguments, "--dtype=bfloat16", name="bfloat16"),
        servers.tokenwire(*arguments, "--dtype=float32", name="float32"),
    ]
    title = f"Floating point on {describe_run(model, threads, rounds)} (16 streams: 1 round)"
    await _compare(title, launches, model, {"plain-1": rounds, "plain-16": 1})


async def transformers(threads: int, rounds: int) -> None:
    launches = [
        servers.tokenwire(hub_model(), "--threads", threads, "--device=cpu"),
        servers.transformers_serve(TEST_MODEL, threads),
    ]
    title = f"transformers in float32 on {describe_run(TEST_MODEL, threads, rounds)}"
    await _compare(title, launches, TEST_MODEL, {"plain-16": rounds})


async def vllm(rounds: int) -> None:
    """Compare with `vllm serve`. vLLM picks its own threads and batch sizes, the same for both.

    Both engines run uncompiled, which saves minutes, and in float32, which every CPU has.
    """
    os.environ.update(VLLM_VARIABLES)
    flags = ("--backend=vllm", "--dtype=float32", "--engine-arg=enforce_eager=true")
    quiet = ("--disable-log-stats", "--disable-uvicorn-access-log")
    command = (engine_python("vllm"), "-m", "tokenwire")
    launches = [
        servers.tokenwire(hub_model(), *flags, command=command),
        servers.vllm_serve(hub_model(), "--dtype=float32", "--enforce-eager", *quiet),
    ]
    title = f"vLLM in float32 on {describe_run(TEST_MODEL, None, rounds)}"
    workloads = {"plain-16": rounds, "plain-64": rounds}
    launches = [_on_equal_terms(launch) for launch in launches]
    await _compare(title, launches, TEST_MODEL, workloads, start_together=True)


@asynccontextmanager
async def _on_equal_terms(launch: _Launch) -> AsyncIterator[servers.Server]:
    """Omit `cache_salt`, which only Tokenwire would get, and let the engine idle afterwards."""
    async with launch as server:

        async def stream(request: Request) -> AsyncIterator[Sequence[int]]:
            async for ids in server.stream(replace(request, salt="")):
                yield ids
            # The sleep is not timed, since a measurement ends at the last token.
            await asyncio.sleep(_VLLM_SPIN_SECONDS)

        yield replace(server, stream=stream)


async def _compare(
    title: str,
    launches: Sequence[_Launch],
    model: str,
    rounds_by_workload: Mapping[str, int],
    *,
    start_together: bool = False,
) -> None:
    """Print a table in which the last of the servers is the baseline.

    Servers may start together only if none sizes its cache by the memory that is free.
    """
    rows = []
    async with AsyncExitStack() as stack:

        async def start(launch: _Launch) -> servers.Server:
            return await warm_up(await stack.enter_async_context(launch), model)

        if start_together:
            async with asyncio.TaskGroup() as group:
                starts = [group.create_task(start(launch)) for launch in launches]
            started = [task.result() for task in starts]
        else:
            started = [await start(launch) for launch in launches]
        *ours, baseline = names = [server.name for server in started]
        for workload, rounds in rounds_by_workload.items():
            for figure, values in (await alternate(started, model, workload, rounds)).items():
                medians = [format_median(values[name]) for name in names]
                ratios = [figure.speedups(values[name], values[baseline]) for name in ours]
                rows.append([str(figure), *medians, *map(format_ratios, ratios)])
        peaks = [f"{server.process.peak_bytes() / 1e6:,.0f}" for server in started]
    rows.append(["peak memory, MB", *peaks, *[""] * len(ours)])
    header = ["figure", *ours, f"baseline: {baseline}"]
    print_table(title, [*header, *(f"{name} against the baseline" for name in ours)], rows)
