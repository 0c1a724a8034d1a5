"""Measure Tokenwire and `vllm serve` over loopback.

Random weights repeat themselves, which speculation would turn into speed that no real model has.
It is off, and so is each prefix cache.
"""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.calls import GREEDY, SAMPLED, at_once
from benchmarks.gpu.workload import STREAMS, Figures, Results, Workload, best_round
from benchmarks.wire import HOST
from tokenwire import Client
from tools.workspace import say

TOKENWIRE = "Tokenwire"
_VLLM = (sys.executable, "-m", "vllm.entrypoints.cli.main")


async def tokenwire(workload: Workload, folder: Path) -> tuple[Results, str]:
    """Return the figures, greedy and sampled, and the path that the server says it took."""
    flags = [f"--device={workload.device}", "--dtype=bfloat16", f"--max-concurrent={STREAMS[-1]}"]
    async with servers.tokenwire(folder, *flags, "--no-prefix-cache", "--no-speculation") as server:
        with Client(f"{HOST}:{server.port}") as client:
            model = client.get_model()
        path = f"execution_path={model.execution_path}, fallbacks={list(model.fallbacks)}"
        say(f"Ready in {server.process.ready_seconds:.0f} s with {path}")
        if model.fallbacks:
            say(f"Its log ends:\n{server.process.startup_log}")
        results = await _measure(server, workload, TOKENWIRE)
        return results | await _measure(server, workload, f"{TOKENWIRE}, sampled", SAMPLED), path


async def vllm_serve(workload: Workload, folder: Path) -> Results:
    flags = ["--no-enable-prefix-caching", *(f"--{each}" for each in _vllm_arguments(workload))]
    async with servers.vllm_serve(folder, *flags, command=_VLLM) as server:
        return await _measure(server, workload, server.name)


async def tokenwire_on_vllm(workload: Workload, folder: Path) -> Results:
    flags = ["--backend=vllm", "--no-prefix-cache"]
    flags += [f"--engine-arg={each}" for each in _vllm_arguments(workload)]
    async with servers.tokenwire(folder, *flags, f"--max-queue={STREAMS[-1]}") as server:
        return await _measure(server, workload, f"{TOKENWIRE} on vLLM")


def _vllm_arguments(workload: Workload) -> list[str]:
    """Return vLLM's arguments for both servers.

    On a GPU they take the defaults. On a CPU, vLLM's defaults would claim most of the memory.
    """
    return ["gpu_memory_utilization=0.2"] if workload.device == "cpu" else []


async def _measure(
    server: servers.Server, workload: Workload, name: str, sampling: Mapping[str, Any] = GREEDY
) -> Results:
    figures = {}
    for streams in STREAMS:
        rounds = []
        for number in range(workload.rounds):
            requests, start = workload.requests(streams, number, sampling), time.perf_counter()
            responses = await at_once(server.stream, requests)
            rounds.append(Figures.of(responses, time.perf_counter() - start))
        figures[streams] = best_round(name, streams, rounds)
    return {name: figures}
