"""Format figures as the Markdown tables of `docs/performance.md`."""

from collections.abc import Iterable, Sequence
from statistics import median

from benchmarks.models import short_name


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [format_row(header), "|---" * len(header) + "|", *map(format_row, rows)]
    print(f"## {title}\n", *lines, "", sep="\n", flush=True)


def describe_run(model: str, threads: int | None, rounds: int) -> str:
    words = [short_name(model)]
    if threads:
        words.append(f"{threads} thread{'s' * (threads > 1)}")
    return ", ".join([*words, f"medians of {rounds} rounds" if rounds > 1 else "1 round"])


def format_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def format_median(values: Sequence[float]) -> str:
    """Show the median, with a decimal if it is small."""
    middle = median(values)
    return f"{middle:,.0f}" if middle >= 100 else f"{middle:.1f}"


def format_ratios(ratios: Sequence[float]) -> str:
    """Show the median of the rounds' ratios, and their range if there are several."""
    if len(ratios) == 1:
        return f"{ratios[0]:.2f}"
    return f"{median(ratios):.2f} ({min(ratios):.2f}\N{EN DASH}{max(ratios):.2f})"
