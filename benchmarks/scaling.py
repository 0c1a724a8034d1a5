"""Work out how a step would scale to many threads, from the times of its stages on one.

A stage of `n` equal tasks takes `ceil(n / threads)` of their time, and a handover if it is shared.
Python's part of a step is not shared. Memory bandwidth is left out, so each figure is a ceiling.
"""

import time
from array import array
from collections.abc import Sequence
from statistics import median
from typing import Any

from benchmarks.isolation import in_new_process
from benchmarks.models import model_folder, short_name
from benchmarks.tables import print_table

_THREADS = (2, 16, 64)
# This is assumed, for a counter that many cores pass around.
_HANDOVER_SECONDS = 3e-6
_REPEATS = 5
# Each step has its streams, and the history and the new tokens of each.
_STEPS = {
    "1 stream": (1, 100, 1),
    "1 stream after 4,000 tokens": (1, 4000, 1),
    "16 streams": (16, 100, 1),
    "prefill of 512 tokens": (1, 0, 512),
}


def measure(models: Sequence[str]) -> None:
    rows = [row for model in models for row in in_new_process(_rows, model)]
    header = ["model", "step", "1 thread, ms", "2 threads, measured"]
    print_table(
        "Speed-up of a step in int8", [*header, *(f"{n}, worked out" for n in _THREADS)], rows
    )


def _rows(name: str) -> list[list[str]]:
    from tokenwire_backends import LoadOptions
    from tokenwire_backends.runtime.runner import Segment
    from tokenwire_backends.transformers.backend import load_model
    from tokenwire_backends.transformers.cpu.threads import set_threads

    options = LoadOptions(model=str(model_folder(name)), device="cpu", quantize="int8", threads=2)
    loop: Any = load_model(options).loop  # The loop's protocol does not expose the runner.
    model, rows = loop.runner.model, []
    # Memory that was never written would be read from one page of zeros.
    for start in range(0, 4096, 512):
        model.forward([Segment(0, start, range(512), 0, "", range(256))])
    for label, (streams, history, tokens) in _STEPS.items():
        tables = [array("i", range(16 * n, 256)) for n in range(streams)]
        step = [Segment(n, history, range(n, n + tokens), 1, "", tables[n]) for n in range(streams)]
        measured = []
        for threads in (1, 2):
            set_threads(threads)
            measured.append(median(_seconds(model.forward, step) for _ in range(_REPEATS)))
        ratios = [measured[0] / measured[1], *_speed_ups(model, step)]
        figures = (f"{each:.1f}" for each in (measured[0] * 1000, *ratios))
        rows.append([short_name(name), label, *figures])
    return rows


def _speed_ups(model: Any, step: Any) -> list[float]:
    serial, stages = min((time_stages(model, step) for _ in range(_REPEATS)), key=_total)

    def seconds_on(threads: int) -> float:
        shared = sum(whole * -(-tasks // threads) / tasks for _, tasks, whole in stages if tasks)
        return serial + shared + _HANDOVER_SECONDS * sum(tasks > 1 for _, tasks, _ in stages)

    return [_total((serial, stages)) / seconds_on(threads) for threads in _THREADS]


def time_stages(model: Any, step: Any) -> tuple[float, list[tuple[str, int, float]]]:
    """Return the seconds outside all stages, and each stage's kind, tasks and seconds."""
    from unittest import mock

    from tokenwire_backends.transformers.cpu.kernels.launch import SCRATCH_FLOATS
    from tokenwire_backends.transformers.cpu.memory import aligned
    from tokenwire_backends.transformers.cpu.threads import ENTRY, Pipeline, set_threads

    scratch, stages, inside = aligned(SCRATCH_FLOATS), [], [0.0]

    def run(pipeline: Pipeline, batch: Any) -> None:
        started = time.perf_counter()
        for stage in pipeline.stages:
            call, words = ENTRY(stage.entry), (stage.arguments.address, batch.address)
            tasks = call(*words, 0, 0, scratch.ctypes.data)
            overhead, whole = (
                _seconds(call, *words, 0, n, scratch.ctypes.data) for n in (0, tasks)
            )
            stages.append((stage.arguments.layout.record.__name__, tasks, max(whole - overhead, 0)))
        inside[0] += time.perf_counter() - started

    set_threads(max(_THREADS))  # A history is split only if there are threads for it.
    with mock.patch.object(Pipeline, "run", run):
        return _seconds(model.forward, step) - inside[0], stages


def _total(timed: tuple[float, list[tuple[str, int, float]]]) -> float:
    return timed[0] + sum(seconds for _, _, seconds in timed[1])


def _seconds(function: Any, *arguments: Any) -> float:
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started
