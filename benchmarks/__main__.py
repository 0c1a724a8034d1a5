"""Alternate Tokenwire and its baselines on the same model, threads and sampling.

Markdown tables go to standard output, and each round's figures to standard error.
"""

import argparse
import asyncio
import signal
import sys
import time
import traceback
from collections.abc import Callable
from fnmatch import fnmatchcase

from benchmarks import (
    chart,
    client_start,
    comparison,
    embeddings,
    engines,
    features,
    http_cost,
    llama_flags,
    long_context,
    offloading,
    own_cost,
    quality,
    scaling,
    shape_speed,
    speculation,
)
from benchmarks.accuracy import run as accuracy
from benchmarks.accuracy.cases import load_cases
from benchmarks.models import GGUF_MODELS, MODELS, short_name
from benchmarks.report import Report
from benchmarks.shapes import SHAPES
from benchmarks.workloads import LATENCY_WORKLOADS, USUAL_WORKLOADS, WORKLOADS
from tokenwire_backends.loading.host import usable_threads
from tools.workspace import ROOT, say


def _compare(size: str, options: argparse.Namespace) -> None:
    smaller, threads = size == "360m", options.threads
    names = [name for name in options.workloads if smaller or name not in LATENCY_WORKLOADS]
    for name in names:
        if (smaller and not options.reuse_flags) or not llama_flags.recall(name, threads):
            asyncio.run(comparison.find_best_flags(name, threads))
    report = Report(MODELS[size], "int8, with llama-server on Q8_0", threads, options.rounds)
    with_llama_cpp = smaller and not options.no_llama_cpp
    try:
        asyncio.run(comparison.compare_int8(report, names, with_llama_cpp=with_llama_cpp))
    finally:
        report.print()


def _compare_on_gguf(options: argparse.Namespace) -> None:
    names, ratios = [name for name in options.workloads if WORKLOADS[name].work], dict[str, float]()
    for model in map(GGUF_MODELS.__getitem__, options.gguf_models):
        report = Report(model, "Q4_K_M", options.threads, options.rounds)
        try:
            asyncio.run(comparison.compare_on_one_file(report, names))
        finally:
            report.print()
        ratios |= {f"{short_name(model)}, {label}": r for label, r in report.speedups().items()}
    if len(ratios) == len(GGUF_MODELS) * sum(bool(WORKLOADS[n].work) for n in USUAL_WORKLOADS):
        title = f"Times as fast as llama-server on the same Q4_K_M file, {options.threads} threads"
        (ROOT / "docs/speed.svg").write_text(chart.draw(ratios, title))


def _accuracy(options: argparse.Namespace) -> None:
    cases, patterns = load_cases(), options.accuracy_cases
    for pattern in patterns:
        if not any(fnmatchcase(case.name, pattern) for case in cases):
            sys.exit(f"error: no case matches {pattern}; a name looks like {cases[0].name}")
    cases = [case for case in cases if any(fnmatchcase(case.name, each) for each in patterns)]
    for size in options.accuracy_models:
        asyncio.run(
            accuracy.measure(MODELS[size], options.accuracy_servers, cases, options.threads)
        )


_PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "gguf": _compare_on_gguf,
    "speculation": lambda options: asyncio.run(
        speculation.measure(options.threads, options.rounds)
    ),
    "long-context": lambda options: asyncio.run(
        long_context.measure(options.threads, options.rounds)
    ),
    "features": lambda options: asyncio.run(
        features.measure(options.threads, options.rounds, options.features)
    ),
    "360m": lambda options: _compare("360m", options),
    "1.7b": lambda options: _compare("1.7b", options),
    "shapes": lambda options: asyncio.run(
        shape_speed.measure(options.shapes, options.threads, options.rounds)
    ),
    "scaling": lambda _: scaling.measure([MODELS["360m"], MODELS["1.7b"], "hybrid", "expert"]),
    "quality": lambda options: quality.measure(
        [MODELS[size] for size in options.quality_models], options.threads
    ),
    "kv-quality": lambda options: long_context.measure_divergence(
        [MODELS[size] for size in options.quality_models], options.threads
    ),
    "accuracy": _accuracy,
    "float": lambda options: asyncio.run(engines.floats(options.threads, options.rounds)),
    "own-cost": lambda options: asyncio.run(own_cost.measure(options.rounds)),
    "http": lambda options: asyncio.run(http_cost.measure(options.threads, options.rounds)),
    "embeddings": lambda options: asyncio.run(embeddings.measure(options.threads, options.rounds)),
    "client-start": lambda _: client_start.measure(),
    "transformers": lambda options: asyncio.run(
        engines.transformers(options.threads, options.rounds)
    ),
    "offloading": lambda options: asyncio.run(offloading.measure(options.threads, options.rounds)),
    "vllm": lambda options: asyncio.run(engines.vllm(options.rounds)),
}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    add = parser.add_argument
    usual_parts = [part for part in _PARTS if part != "vllm"]
    add("--parts", nargs="+", choices=list(_PARTS), default=usual_parts, help="default: not vllm")
    add("--workloads", nargs="+", choices=USUAL_WORKLOADS, default=USUAL_WORKLOADS)
    add("--gguf-models", nargs="+", choices=list(GGUF_MODELS), default=list(GGUF_MODELS))
    add("--shapes", nargs="+", choices=list(SHAPES), default=["hybrid", "expert"])
    add("--quality-models", nargs="+", choices=list(MODELS), default=["360m", "1.7b"])
    add("--accuracy-models", nargs="+", choices=list(MODELS), default=list(MODELS))
    add("--accuracy-servers", nargs="+", choices=accuracy.SERVERS, default=list(accuracy.SERVERS))
    add("--accuracy-cases", nargs="+", default=["*"], metavar="GLOB", help="such as 'named/*'")
    add("--features", nargs="+", default=["*"], metavar="GLOB", help="such as 'top-p*'")
    add("--reuse-flags", action="store_true", help="take llama-server's flags from the last trial")
    add("--no-llama-cpp", action="store_true", help="leave out Tokenwire on llama.cpp")
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=usable_threads())
    options = parser.parse_args()
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    return options


def main() -> None:
    options, failed = _parse_arguments(), []
    # A run that is terminated still stops its servers and prints the rows that it has.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for part in options.parts:
        say(f"Running the part {part}")
        start = time.monotonic()
        try:
            _PARTS[part](options)
        except (Exception, SystemExit):
            traceback.print_exc()
            failed.append(part)
        say(f"The part {part} took {time.monotonic() - start:.0f} s")
    if failed:
        sys.exit(f"error: these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
