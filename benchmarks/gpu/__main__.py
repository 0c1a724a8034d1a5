"""Measure Tokenwire and its baselines on a GPU, one after another, since each takes the card."""

import argparse
import asyncio
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.gpu import checkpoint, continuous_batching, limit, report, serving
from benchmarks.gpu.continuous_batching import COMPILED, DEFAULTS, GRAPHS
from benchmarks.gpu.workload import LLAMA_3_8B, REHEARSAL, STREAMS, Results, Workload
from benchmarks.isolation import in_new_process
from tools.engine_environments import VLLM_VARIABLES
from tools.workspace import CACHE, say


def _transformers(workload: Workload, folder: Path, setting: str) -> Results:
    return in_new_process(continuous_batching.measure, workload, folder, setting)


BASELINES: dict[str, list[Callable[[Workload, Path], Results]]] = {
    "transformers": [partial(_transformers, setting=each) for each in (GRAPHS, DEFAULTS)],
    "transformers-compiled": [partial(_transformers, setting=COMPILED)],
    "vllm": [
        lambda *arguments: asyncio.run(serving.vllm_serve(*arguments)),
        lambda *arguments: asyncio.run(serving.tokenwire_on_vllm(*arguments)),
    ],
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "baselines",
        nargs="*",
        metavar="BASELINE",
        help=f"{', '.join(BASELINES)} (default: transformers, and vllm if it is installed)",
    )
    parser.add_argument("--cpu", action="store_true", help="rehearse with a tiny shape")
    options = parser.parse_args()
    if unknown := [name for name in options.baselines if name not in BASELINES]:
        parser.error(f"{unknown[0]} is not a baseline; use {', '.join(BASELINES)}")
    if not (options.cpu or torch.cuda.is_available()):
        sys.exit(f"error: torch {torch.__version__} finds no GPU; rehearse with --cpu")

    os.environ.update(VLLM_VARIABLES, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    baselines = options.baselines or [name for name in ("transformers", "vllm") if find_spec(name)]
    # The checkpoint has 16 GB, and the default temporary folder may be in memory.
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        return compare(REHEARSAL if options.cpu else LLAMA_3_8B, Path(folder), baselines)


def compare(workload: Workload, folder: Path, baselines: Sequence[str]) -> int:
    """Print the comparison, and return 1 if a baseline failed. A missed target is no failure."""
    device = in_new_process(limit.measure_device, workload.device)
    say(f"Making random weights in {workload.name}")
    reads = in_new_process(checkpoint.save, workload, folder)
    steps = {each: limit.step_seconds(workload, reads, device, each) for each in STREAMS}
    say(f"The limit for one stream is {1 / steps[1]:,.0f} tokens a second")

    results, path = asyncio.run(serving.tokenwire(workload, folder))
    failures = []
    for name in baselines:
        for measure in BASELINES[name]:
            try:
                results |= measure(workload, folder)
            except Exception:
                # Time on a GPU is scarce, so the other figures are still printed.
                traceback.print_exc()
                failures.append(f"a run of {name} failed")

    title = (
        f"{workload.name} in bfloat16 on {device.name} ({device.bytes_per_second / 1e9:,.0f} GB/s),"
        f" {workload.prompt_tokens} tokens in and {workload.output_tokens} out,"
        f" best of {workload.rounds} rounds,"
        f" torch {torch.__version__}, transformers {version('transformers')}"
    )
    report.print_figures(title, results, steps)
    print("; ".join([report.print_targets(results, steps), path, *failures]))
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
