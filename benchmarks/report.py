"""Collect the figures of one model's comparison, and show them as a table."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

from benchmarks.models import short_name
from benchmarks.rounds import Results
from benchmarks.servers import OPENVINO, Server
from benchmarks.tables import describe_run, format_median, format_ratios, print_table
from benchmarks.workloads import Figure
from tools.workspace import say

OURS, ON_LLAMA_CPP = "Tokenwire", "Tokenwire on llama.cpp"
LLAMA, WITHOUT_PREFIXES = "llama-server", "with `--no-prefix-cache`"
_FIGURE, _FLAGS = "figure", "its best flags"
_OVER_LLAMA, _OVER_OPENVINO = "against llama-server", "against OpenVINO"
_LLAMA_CPP_OVER_LLAMA = "on llama.cpp, against llama-server"
_COLUMNS = (
    *(_FIGURE, OURS, LLAMA, _OVER_LLAMA, OPENVINO, _OVER_OPENVINO),
    *(ON_LLAMA_CPP, _LLAMA_CPP_OVER_LLAMA, _FLAGS),
)
_SERVERS = (OURS, LLAMA, OPENVINO, ON_LLAMA_CPP)
# Each column of ratios divides one server's speed by another's.
_RATIOS = {
    _OVER_LLAMA: (OURS, LLAMA),
    _OVER_OPENVINO: (OURS, OPENVINO),
    _LLAMA_CPP_OVER_LLAMA: (ON_LLAMA_CPP, LLAMA),
}


@dataclass
class Report:
    model: str
    weights: str  # This says what each server is given.
    threads: int
    rounds: int
    ready_seconds: dict[str, dict[str, float]] = field(default_factory=dict)
    limits: dict[Figure, float] = field(default_factory=dict)
    _results: Results = field(default_factory=dict)
    _flags: dict[Figure, str] = field(default_factory=dict)
    _megabytes: dict[str, float] = field(default_factory=dict)

    def add_rows(self, results: Results, best_flags: dict[Figure, str]) -> None:
        """Record each figure, with the `llama-server` that had the best flags for it."""
        for figure, values in results.items():
            self._results[figure] = values | {LLAMA: values[f"{LLAMA} {best_flags[figure]}"]}
        self._flags |= best_flags

    def add_peak(self, server: Server) -> None:
        megabytes = server.process.peak_bytes() / 1e6
        self._megabytes[server.name] = max(megabytes, self._megabytes.get(server.name, 0))
        say(f"{short_name(self.model)}, peak memory, MB: {megabytes:.0f} ({server.name})")

    def print(self) -> None:
        if not self._results:
            return
        rows = [*self._speed_rows(), *self._limit_rows(), *self._memory_rows(), *self._ready_rows()]
        header = [column for column in _COLUMNS if any(column in row for row in rows)]
        title = f"{self.weights}: {describe_run(self.model, self.threads, self.rounds)}"
        print_table(title, header, ([row.get(column, "") for column in header] for row in rows))

    def speedups(self) -> dict[str, float]:
        return {
            figure.label: median(figure.speedups(values[OURS], values[LLAMA]))
            for figure, values in self._results.items()
        }

    def _speed_rows(self) -> Iterator[dict[str, str]]:
        for figure, values in self._results.items():
            row = {_FIGURE: str(figure), _FLAGS: f"`{self._flags[figure]}`"}
            row |= {name: format_median(values[name]) for name in _SERVERS if name in values}
            for column, (ours, baseline) in _RATIOS.items():
                if ours in values and baseline in values:
                    row[column] = format_ratios(figure.speedups(values[ours], values[baseline]))
            yield row

    def _limit_rows(self) -> Iterator[dict[str, str]]:
        for figure, limit in self.limits.items():
            values = self._results[figure]
            label = f"{figure.label}, share of the limit of {format_median([limit])} {figure.unit}"
            shares = {name: median(values[name]) / limit for name in _SERVERS if name in values}
            yield {_FIGURE: label} | {name: f"{share:.0%}" for name, share in shares.items()}

    def _memory_rows(self) -> Iterator[dict[str, str]]:
        """Take the smallest `llama-server` whose slots and KV cache match Tokenwire's."""
        llamas = [name for name in self._megabytes if name.startswith(LLAMA)]
        alike = [name for name in llamas if "-np 16 " in name] or llamas
        smallest = min(alike, key=self._megabytes.__getitem__)
        peaks = self._megabytes | {LLAMA: self._megabytes[smallest]}
        row = {_FIGURE: "peak memory, MB", _FLAGS: f"`{smallest.partition(' ')[2]}`"}
        yield row | {name: f"{peaks[name]:,.0f}" for name in _SERVERS if name in peaks}
        if peak := peaks.get(WITHOUT_PREFIXES):
            yield {_FIGURE: f"the same {WITHOUT_PREFIXES}", OURS: f"{peak:,.0f}"}

    def _ready_rows(self) -> Iterator[dict[str, str]]:
        for start, seconds in self.ready_seconds.items():
            yield {_FIGURE: f"{start}, s"} | {name: f"{each:.1f}" for name, each in seconds.items()}
