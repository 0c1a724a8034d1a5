"""Print the figures as tables, with the targets beside them."""

from collections.abc import Mapping
from dataclasses import astuple

from benchmarks.gpu.serving import TOKENWIRE
from benchmarks.gpu.workload import STREAMS, Results
from benchmarks.tables import format_median, print_table

_SHARE_OF_LIMIT = 0.7
_TIMES_TRANSFORMERS = 1.5


def print_figures(title: str, results: Results, step_seconds: Mapping[int, float]) -> None:
    header = ["streams", "server", "tokens a second", "first token, ms", "between tokens, ms"]
    rows = []
    for streams in STREAMS:
        for name, figures in results.items():
            cells = [format_median([value]) for value in astuple(figures[streams])]
            rows.append([str(streams), name, *cells])
        rate, step = streams / step_seconds[streams], 1000 * step_seconds[streams]
        rows.append([str(streams), "the bandwidth limit", f"{rate:,.0f}", "", f"{step:.2f}", ""])
    print_table(title, [*header, "p99 gap, ms"], rows)


def print_targets(results: Results, step_seconds: Mapping[int, float]) -> str:
    """Compare Tokenwire with the limit and transformers' fastest setting, and return the tally."""
    ours = {streams: figures.tokens_per_second for streams, figures in results[TOKENWIRE].items()}
    targets = [("1 stream, against the limit", ours[1] * step_seconds[1], _SHARE_OF_LIMIT)]
    if settings := [each for name, each in results.items() if name.startswith("transformers")]:
        for streams in STREAMS:
            ratio = ours[streams] / max(each[streams].tokens_per_second for each in settings)
            label = f"{streams} stream{'s' * (streams > 1)}, against transformers"
            targets.append((label, ratio, _TIMES_TRANSFORMERS))
    rows = [
        [label, f"{ratio:.2f}", f"{target:.2f}", "met" if ratio >= target else "missed"]
        for label, ratio, target in targets
    ]
    print_table("Targets on an H100", ["Tokenwire's throughput", "ratio", "target", "result"], rows)
    return f"{sum(row[-1] == 'met' for row in rows)} of {len(rows)} targets met"
