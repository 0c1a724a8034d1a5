"""Compare plain text on floating-point weights: with the release, other servers and offloading."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from benchmarks import servers
from benchmarks.models import MODELS, RELEASED_COMMIT
from benchmarks.rounds import alternate, warm_up
from benchmarks.tables import describe_run, format_median, format_ratios, print_table
from tools.artifacts import TEST_MODEL, commit_source, hub_model
from tools.rigs import VLLM_VARIABLES, rig_python
from tools.workspace import CACHE


async def floats(threads: int, rounds: int) -> None:
    """Compare float32 and bfloat16 with the release. 16 streams are slow, so they run once."""
    model, source = MODELS["360m"], commit_source(RELEASED_COMMIT)
    arguments = (hub_model(model), "--threads", threads, "--device=cpu")
    path = os.pathsep.join(str(source / part) for part in ("client", "server", "backends"))
    released = ("env", f"PYTHONPATH={path}", *servers.TOKENWIRE)
    launches = [
        servers.tokenwire(*arguments, "--dtype=float32", name="float32"),
        servers.tokenwire(*arguments, "--dtype=bfloat16", name="bfloat16"),
        servers.tokenwire(*arguments, command=released, name=f"float32 at {RELEASED_COMMIT}"),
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
    """Compare with `vllm serve`. vLLM picks its own threads, the same for both."""
    os.environ.update(VLLM_VARIABLES)
    flags = ("--backend=vllm", "--engine-arg=enforce_eager=true")
    command = (rig_python("vllm"), "-m", "tokenwire")
    launches = [
        servers.tokenwire(hub_model(), *flags, command=command),
        servers.vllm_serve(hub_model(), "--enforce-eager"),
    ]
    title = f"vLLM on {describe_run(TEST_MODEL, None, rounds)}"
    await _compare(title, launches, TEST_MODEL, {"plain-16": rounds})


async def offloading(threads: int, rounds: int) -> None:
    arguments = (hub_model(), "--threads", threads, "--device=cpu")
    spilling = ("--max-memory=200MB", "--offload-folder", CACHE / "offload")
    launches = [
        servers.tokenwire(*arguments, *spilling, name="`--max-memory 200MB`"),
        servers.tokenwire(*arguments, name="all in memory"),
    ]
    title = f"Offloading {describe_run(TEST_MODEL, threads, rounds)}"
    await _compare(title, launches, TEST_MODEL, {"plain-1": rounds})


async def _compare(
    title: str,
    launches: Sequence[AbstractAsyncContextManager[servers.Server]],
    model: str,
    rounds_by_workload: Mapping[str, int],
) -> None:
    """Print a table in which the last of the servers is the baseline."""
    rows = []
    async with AsyncExitStack() as stack:
        started = [await warm_up(await stack.enter_async_context(each), model) for each in launches]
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
