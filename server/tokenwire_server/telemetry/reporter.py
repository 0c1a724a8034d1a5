"""Pass each event to the logs, metrics, traces and load reports that need it."""

import os
from typing import TYPE_CHECKING

from tokenwire_server.core.errors import Reason
from tokenwire_server.core.model import ServedModel
from tokenwire_server.settings import Settings
from tokenwire_server.telemetry import load_report
from tokenwire_server.telemetry.logs import log_request
from tokenwire_server.telemetry.metrics import Metrics, Totals
from tokenwire_server.telemetry.record import Record

if TYPE_CHECKING:
    from tokenwire_server.telemetry.traces import Traces

# Another replica would have done better with these.
_REPLICA_FAULTS = {Reason.QUEUE_FULL.name, Reason.JOB_FAILED.name}


class Telemetry:
    """It belongs to the event loop, except for `close`, which blocks."""

    def __init__(self, settings: Settings) -> None:
        self.totals = Totals()
        self._load = load_report.LoadMeter()
        self._traces = _traces_if_wanted(settings.model_name)
        self.metrics = Metrics(settings.model_name, self.totals)

    def loaded(self, model: ServedModel) -> None:
        versions = {f"{name}_version".replace("-", "_"): v for name, v in model.versions.items()}
        self.totals.slots = model.info.max_concurrent
        self.totals.adapters = model.info.adapters
        self.totals.about_model = {
            "model": model.name,
            "backend": model.backend_name,
            "fingerprint": model.fingerprint,
            "quantization": model.info.quantization,
            **versions,
        }

    def admitted(self) -> None:
        self._load.count(requests=1)

    def load_changed(self, running: int, waiting: int, demand: float | None = None) -> None:
        """`demand` is the load as a share of what runs at once. By default it counts slots."""
        totals = self.totals
        totals.running, totals.waiting = running, waiting
        totals.demand = (running + waiting) / totals.slots if demand is None else demand
        self._load.set_demand(totals.demand)

    def prompt_computed(self, record: Record) -> None:
        counts = self.totals.tokens.of(record.tenant.name)
        counts.input += record.prompt_tokens
        counts.cached += record.cached_tokens
        self.metrics.queued(record)

    def generated(self, record: Record, tokens: int) -> None:
        self.totals.tokens.of(record.tenant.name).output += tokens

    def first_token(self, record: Record) -> None:
        self.prompt_computed(record)
        self.metrics.first_token(record)

    def ended(self, record: Record) -> None:
        if record.reason in _REPLICA_FAULTS:
            self._load.count(errors=1)
        self.metrics.ended(record)
        trace_id = self._traces.ended(record) if self._traces else None
        if record.uses_model:
            log_request(record, trace_id)

    def turned_away(self, reason: Reason) -> None:
        """Count the call but do not log it, so that a stranger cannot fill the disk."""
        self.metrics.count("", reason.status, reason.name)

    def load_report(self) -> tuple[str, bytes]:
        return load_report.TRAILER, self._load.report()

    def close(self) -> None:
        if self._traces:
            self._traces.close()


def _traces_if_wanted(model_name: str) -> "Traces | None":
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    default = "otlp" if any(map(os.environ.get, endpoints)) else ""
    listed = (os.environ.get("OTEL_TRACES_EXPORTER") or default).lower().replace(",", " ").split()
    exporters = [name for name in listed if name != "none"]
    if not exporters or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    from tokenwire_server.telemetry.traces import Traces  # The SDK is slow to import.

    return Traces(model_name, exporters)
