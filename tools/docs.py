"""Write the manual's tables of settings, limits, metrics and models from the code: `make docs`."""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

from tokenwire_backends import EngineStats, LoadOptions
from tokenwire_backends.interface import DraftCounts
from tokenwire_backends.options import Flag
from tokenwire_server.app.command import serve
from tokenwire_server.constraints import limits as grammar_limits
from tokenwire_server.core import limits
from tokenwire_server.settings import Settings
from tokenwire_server.telemetry.record import Record
from tokenwire_server.telemetry.reporter import Telemetry
from tools import model_tables
from tools.workspace import ROOT

PAGES = sorted((ROOT / "docs").glob("*.md"))

_GENERATED = re.compile(r"(<!-- make docs: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def regenerated(page: Path) -> str:
    """Return the page's text with each generated table brought up to date."""
    return _GENERATED.sub(lambda found: found[1] + _TABLES[found[2]]() + found[3], page.read_text())


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in rows)
    return f"| {' | '.join(header)} |\n|{'---|' * len(header)}\n{''.join(lines)}"


def _options(*, of_engine: bool) -> list[click.Option]:
    engine = {option.name for option in fields(LoadOptions)}
    options = (each for each in serve.params if isinstance(each, click.Option))
    return [option for option in options if (option.name in engine) == of_engine]


def _usage(option: click.Option) -> str:
    value = option.metavar or "|".join(getattr(option.type, "choices", ()))
    return f"`{option.opts[0]} {value}`" if value else f"`{option.opts[0]}`"


def _meaning(option: click.Option) -> str:
    return re.sub(r"--[a-z-]+", r"`\g<0>`", option.help or "")


def _server_settings() -> str:
    rows = []
    for option in _options(of_engine=False):
        default = option.default[0] if option.default and option.multiple else option.default  # type: ignore[index]
        shown = "" if default is None or default is False or default == () else f"`{default}`"
        rows.append((_usage(option), shown, _meaning(option)))
    return _table(("option", "default", "meaning"), rows)


def _engine_options() -> str:
    backends = {option.name: Flag.of(option).backends for option in fields(LoadOptions)}
    rows = [
        (_usage(option), ", ".join(backends[str(option.name)]) or "all", _meaning(option))
        for option in _options(of_engine=True)
    ]
    return _table(("option", "backends", "meaning"), rows)


def _limits() -> str:
    rows = [
        (meaning, _amount(getattr(module, name), name.endswith("BYTES")))
        for module in (limits, grammar_limits)
        for name, meaning in re.findall(r"(?m)^(\w+) = .*  # (.*)\.$", inspect.getsource(module))
    ]
    return _table(("what", "the most"), rows)


def _amount(value: int, of_bytes: bool) -> str:
    for unit, size in (("MiB", 2**20), ("KiB", 2**10)):
        if of_bytes and value % size == 0:
            return f"{value // size} {unit}"
    return f"{value:,}"


def _metrics() -> str:
    """List the metrics after one made-up call, since labels show only once there is a sample."""
    telemetry = Telemetry(Settings(model=""))
    info = SimpleNamespace(max_concurrent=1, quantization="", adapters={})
    model: Any = SimpleNamespace(
        info=info, name="", backend_name="", fingerprint="", versions={"*": ""}
    )
    telemetry.loaded(model)
    telemetry.totals.engine = EngineStats(cache_use=0, drafts={"": DraftCounts(0, 0)})
    call = Record("Generate", None, (), "", started=0, first_token=1, last_token=2)
    call.completion_tokens = 2
    telemetry.first_token(call)
    telemetry.metrics.ended(call)
    telemetry.metrics.ignored_fields("", null=1)
    rows = []
    for metric in telemetry.metrics.registry.collect():
        if not metric.name.startswith("process_"):
            name = metric.name + "_total" * (metric.type == "counter")
            labels = ", ".join(f"`{key}`" for key in metric.samples[0].labels if key != "le")
            rows.append((f"`{name}`", metric.type, labels, metric.documentation))
    return _table(("metric", "type", "labels", "meaning"), rows)


_TABLES: dict[str, Callable[[], str]] = {
    "server-settings": _server_settings,
    "engine-options": _engine_options,
    "limits": _limits,
    "metrics": _metrics,
    "transformers-architectures": lambda: _table(
        ("kind", "path on a CPU", "architectures"), model_tables.transformers_architectures()
    ),
    "llama-cpp-architectures": lambda: _table(
        ("kind", "architectures"), model_tables.llama_cpp_architectures()
    ),
    "gguf-support": lambda: _table(("part", "served"), model_tables.gguf_support()),
    "tool-formats": lambda: _table(
        ("`--tool-format`", "a call", "templates"), model_tables.tool_formats()
    ),
    "reasoning-formats": lambda: _table(
        ("`--reasoning-format`", "a block", "templates"), model_tables.reasoning_formats()
    ),
}

if __name__ == "__main__":
    for each_page in PAGES:
        each_page.write_text(regenerated(each_page))
