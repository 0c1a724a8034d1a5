"""Run contenders in turn, and sum up their figures."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from statistics import median
from typing import TypeAlias

from benchmarks.calls import Ask
from benchmarks.contenders import Contender
from benchmarks.texts import Texts
from benchmarks.workloads import Figures, Workload, at_once

Field: TypeAlias = Sequence[AbstractAsyncContextManager[Contender]]

HEADER = (
    "| figure | Tokenwire | peer | the peer's | times better | range |\n|---|---|---|---|---|---|"
)


@dataclass(frozen=True)
class Row:
    figure: str
    peer: str
    ours: list[float]  # By round.
    theirs: list[float]

    @property
    def ratios(self) -> list[float]:
        """Above 1 where Tokenwire did better."""
        pairs = zip(self.ours, self.theirs, strict=True)
        return [b / a if self.figure.endswith("ms") else a / b for a, b in pairs]

    def __str__(self) -> str:
        ratios, ours, theirs = self.ratios, median(self.ours), median(self.theirs)
        return (
            f"| {self.figure} | {ours:,.0f} | {self.peer} | {theirs:,.0f} "
            f"| {median(ratios):.2f} | {min(ratios):.2f}-{max(ratios):.2f} |"
        )


async def compare(
    field: Field,
    workload: Workload,
    model: str,
    rounds: int,
    bare_engine: Callable[[], Figures] | None = None,
) -> list[Row]:
    """The first of `field` against each of the others."""
    tokenizer = Texts.tokenizer(model)
    results: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(
        lambda: defaultdict(list)
    )

    def note(name: str, figures: Figures) -> None:
        for figure, value in figures.items():
            results[figure][name].append(value)

    async with AsyncExitStack() as stack:
        contenders = [await stack.enter_async_context(contender) for contender in field]
        for contender in contenders:
            await at_once(contender.stream, [Ask(Texts(tokenizer, 0).story(32), 8)] * 2)
        for number in range(rounds):
            # The order rotates, so that nobody always runs first or last.
            first = number % len(contenders)
            for contender in (*contenders[first:], *contenders[:first]):
                note(contender.name, await workload(contender.stream, Texts(tokenizer, number + 1)))
            if bare_engine:
                note("llama-batched-bench", bare_engine())
        memory = ", ".join(f"{c.name} {c.peak_bytes() / 1e6:,.0f}" for c in contenders)
    ours = contenders[0].name
    rows = [
        Row(figure, peer, values[ours], theirs)
        for figure, values in results.items()
        for peer, theirs in values.items()
        if peer != ours
    ]
    print(*rows, f"peak memory, MB: {memory}", sep="\n", flush=True)
    return rows
