"""Passes each event to the logs, metrics, traces and load reports that need it."""

import os
from typing import TYPE_CHECKING

from tokenwire_server.admission import Admission
from tokenwire_server.errors import Reason
from tokenwire_server.model import ServedModel
from tokenwire_server.settings import Settings
from tokenwire_server.telemetry import load_report
from tokenwire_server.telemetry.logs import log_request
from tokenwire_server.telemetry.metrics import Metrics, Totals
from tokenwire_server.telemetry.record import Record

if TYPE_CHECKING:
    from tokenwire_server.telemetry.traces import Traces

# What another replica would have done better.
_REPLICA_FAULTS = {Reason.QUEUE_FULL.name, Reason.JOB_FAILED.name}


class Telemetry:
    """For the event loop, but for `close`, which blocks."""

    def __init__(self, settings: Settings) -> None:
        self.totals = Totals()
        self._load = load_report.LoadMeter()
        self._traces = _traces_if_wanted(settings.model_name)
        self._metrics = Metrics(settings.model_name, self.totals)
        if settings.metrics_listen:
            self._metrics.serve(settings.metrics_listen)

    def loaded(self, model: ServedModel) -> None:
        versions = {f"{name}_version".replace("-", "_"): v for name, v in model.versions.items()}
        self.totals.slots = model.facts.max_concurrent
        self.totals.about_model = {
            "model": model.name,
            "backend": model.backend_name,
            "fingerprint": model.fingerprint,
            "quantization": model.facts.quantization,
            **versions,
        }

    def admitted(self, admission: Admission) -> None:
        self._load.count_request()
        self.load_changed(admission)

    def load_changed(self, admission: Admission) -> None:
        self.totals.running, self.totals.waiting = admission.running, admission.waiting
        self._load.set_demand((admission.running + admission.waiting) / admission.slots)

    def first_token(self, record: Record) -> None:
        self.totals.input_tokens += record.prompt_tokens
        self.totals.cached_tokens += record.cached_tokens
        self._metrics.first_token(record)

    def ended(self, record: Record) -> None:
        if record.reason in _REPLICA_FAULTS:
            self._load.count_error()
        self._metrics.ended(record)
        trace_id = self._traces.ended(record) if self._traces else None
        if record.generates:
            log_request(record, trace_id)

    def unauthenticated(self) -> None:
        """Counted and not logged, so that a stranger cannot fill the disk."""
        self._metrics.count("", "UNAUTHENTICATED", Reason.BAD_TOKEN.name)

    def load_report(self) -> tuple[str, bytes]:
        return load_report.TRAILER, self._load.report()

    def close(self) -> None:
        if self._traces:
            self._traces.close()
        self._metrics.close()


def _traces_if_wanted(model_name: str) -> "Traces | None":
    endpoints = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    default = "otlp" if any(map(os.environ.get, endpoints)) else ""
    listed = (os.environ.get("OTEL_TRACES_EXPORTER") or default).lower().replace(",", " ").split()
    exporters = [name for name in listed if name != "none"]
    if not exporters or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    from tokenwire_server.telemetry.traces import Traces  # The SDK is slow to import.

    return Traces(model_name, exporters)
