"""Measure hybrid models and mixtures of experts in int8, on shapes with random weights."""

from collections.abc import Sequence
from statistics import median

from benchmarks import servers
from benchmarks.comparison import speed_limits
from benchmarks.models import model_folder
from benchmarks.rounds import alternate, warm_up
from benchmarks.tables import describe_run, format_median, print_table
from benchmarks.wire import HOST
from tokenwire import Client

_WORKLOADS = ("plain-1", "plain-16", "prefill")


async def measure(shapes: Sequence[str], threads: int, rounds: int) -> None:
    for shape in shapes:
        rows = await _rows(shape, threads, rounds)
        title = f"Random weights in int8: {describe_run(shape, threads, rounds)}"
        print_table(title, ("figure", "Tokenwire int8", "the limit", "share of the limit"), rows)


async def _rows(shape: str, threads: int, rounds: int) -> list[list[str]]:
    # A random model can repeat itself, and its drafts would then be accepted too often.
    flags = ("--quantize=int8", "--device=cpu", f"--threads={threads}", "--no-speculation")
    rates = {}
    async with servers.tokenwire(model_folder(shape), *flags) as server:
        await warm_up(server, shape)
        with Client(f"{HOST}:{server.port}") as client:
            path = client.get_model().execution_path
        for name in _WORKLOADS:
            for figure, values in (await alternate([server], shape, name, rounds)).items():
                rates[figure] = values[server.name]
        megabytes = server.process.peak_bytes() / 1e6
    rows = []
    for figure, limit in speed_limits(shape, threads, _WORKLOADS).items():
        share = f"{median(rates[figure]) / limit:.0%}"
        rows.append([str(figure), format_median(rates[figure]), format_median([limit]), share])
    rows.append(["peak memory, MB", f"{megabytes:,.0f}", "", ""])
    rows.append(["execution path", f"`{path}`", "", ""])
    return rows
