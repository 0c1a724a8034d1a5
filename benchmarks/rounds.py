"""Run a workload on several servers in turn, and log each figure as it comes."""

from collections.abc import Sequence
from typing import TypeAlias

from benchmarks.calls import Request, at_once
from benchmarks.models import load_tokenizer, short_name
from benchmarks.servers import Server
from benchmarks.texts import Texts
from benchmarks.workloads import WORKLOADS, Figure
from tools.workspace import say

# For each figure and the name of each server, this holds the value of each round.
Results: TypeAlias = dict[Figure, dict[str, list[float]]]

TRIAL_ROUND = 0


async def warm_up(server: Server, model: str) -> Server:
    """Send two short requests, so that no round pays for reading the weights from disk."""
    say(f"{server.name}: ready in {server.process.ready_seconds:.1f} s")
    texts = Texts(load_tokenizer(model), "warm-up", TRIAL_ROUND)
    await at_once(server.stream, [Request(texts.story(8), 4) for _ in range(2)])
    return server


async def run_round(server: Server, model: str, name: str, number: int) -> dict[Figure, float]:
    workload = WORKLOADS[name]
    values = await workload.run(server, Texts(load_tokenizer(model), name, number))
    figures = dict(zip(workload.figures, values, strict=True))
    occasion = "trial" if number == TRIAL_ROUND else f"round {number}"
    for figure, value in figures.items():
        say(f"{short_name(model)}, {occasion}, {figure}: {value:.1f} ({server.name})")
    return figures


async def alternate(servers: Sequence[Server], model: str, name: str, rounds: int) -> Results:
    """Run the rounds in a rotating order, so that no server is always first or last."""
    results: Results = {figure: {} for figure in WORKLOADS[name].figures}
    for number in range(rounds):
        first = number % len(servers)
        for server in (*servers[first:], *servers[:first]):
            for figure, value in (await run_round(server, model, name, number + 1)).items():
                results[figure].setdefault(server.name, []).append(value)
    return results
