"""Prometheus metrics. Each label has a bounded number of values."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from tokenwire_backends import EngineStats
from tokenwire_server.telemetry.record import Record
from tokenwire_server.telemetry.token_counts import TokenCounters

_GEN_AI = ("gen_ai_operation_name", "gen_ai_provider_name", "gen_ai_request_model")
# OpenTelemetry advises all but the last two, which are for the long answers of a CPU.
_DURATION_BUCKETS = tuple(0.01 * 2**power for power in range(16))
_FIRST_TOKEN_BUCKETS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(30, 120),
)
_TOKEN_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5)


@dataclass(slots=True)
class Totals:
    """Plain numbers that a scrape reads, for what changes too often to take a lock each time."""

    tokens: TokenCounters = field(default_factory=TokenCounters)
    preemptions: int = 0
    running: int = 0
    waiting: int = 0
    slots: int = 0
    demand: float = 0
    engine: EngineStats = field(default_factory=EngineStats)
    about_model: Mapping[str, str] = field(default_factory=dict)
    adapters: Collection[str] = ()
    dropped_log_lines: Callable[[], int] = lambda: 0


class Metrics:
    def __init__(self, model_name: str, totals: Totals) -> None:
        self._model_name, self._totals = model_name, totals
        prometheus.disable_created_metrics()
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

        histogram: Any = partial(prometheus.Histogram, registry=registry)
        counter = partial(prometheus.Counter, registry=registry)
        outcome = ("method", "status", "reason", "finish_reason")
        self._requests = counter("tokenwire_requests", "Calls that have ended.", outcome)
        self._resumed = counter("tokenwire_resumed_requests", "Valid calls that resumed a stream.")
        self._ignored = counter(
            "tokenwire_ignored_fields",
            "Fields of HTTP requests that were `null` or `unused`.",
            ("method", "kind"),
        )
        wait = partial(histogram, buckets=_FIRST_TOKEN_BUCKETS)
        self._queue = wait("tokenwire_queue_duration_seconds", "The wait for a slot.")
        self._first_token = wait(
            "gen_ai_server_time_to_first_token_seconds", "From arrival to first token.", _GEN_AI
        )
        self._token = histogram(
            "gen_ai_server_time_per_output_token_seconds",
            "The mean time of an answer's tokens after the first.",
            _GEN_AI,
            buckets=_TOKEN_BUCKETS,
        )
        self._duration = histogram(
            "gen_ai_server_request_duration_seconds",
            "From arrival to the end of the call.",
            (*_GEN_AI, "error_type"),
            buckets=_DURATION_BUCKETS,
        )

    def count(self, method: str, status: str, reason: str, finish_reason: str = "") -> None:
        self._requests.labels(method, status, reason, finish_reason).inc()

    def ignored_fields(self, method: str, **counts: int) -> None:
        for kind, count in counts.items():
            if count:
                self._ignored.labels(method, kind).inc(count)

    def queued(self, record: Record) -> None:
        self._queue.observe(record.queue)

    def first_token(self, record: Record) -> None:
        self._first_token.labels(*self._gen_ai_labels(record)).observe(record.first_token)

    def ended(self, record: Record) -> None:
        self.count(record.method, record.status, record.reason, *record.finish_reasons[-1:])
        if not record.uses_model:
            return
        labels = self._gen_ai_labels(record)
        error_type = "" if record.status == "OK" else record.status
        self._duration.labels(*labels, error_type).observe(record.elapsed())
        if pace := record.seconds_per_token:
            self._token.labels(*labels).observe(pace)
        if record.resumed and record.sampling:
            self._resumed.inc()

    def collect(self) -> Iterator[Metric]:
        totals = self._totals
        yield from totals.tokens.collect()
        engine = totals.engine
        for name, help, count in (
            ("evicted_prefixes", "Cached prefixes dropped to make room.", engine.evicted_prefixes),
            ("preemptions", "Slots that a request gave up for another tenant.", totals.preemptions),
            ("recomputed_tokens", "Tokens recomputed after preemption.", engine.recomputed_tokens),
            ("accepted_draft_tokens", "Draft tokens that were accepted.", engine.accepted_drafts),
            ("rejected_draft_tokens", "Draft tokens that were rejected.", engine.rejected_drafts),
            ("encoded_images", "Images that no cache had.", engine.encoded_images),
            ("dropped_log_lines", "Lines that the log had to drop.", totals.dropped_log_lines()),
        ):
            yield CounterMetricFamily(f"tokenwire_{name}", help, count)
        help, labels = (
            "Each drafter's tokens, by whether they were accepted.",
            ("drafter", "outcome"),
        )
        drafts = CounterMetricFamily("tokenwire_draft_tokens", help, labels=labels)
        for drafter, counts in engine.drafts.items():
            for outcome, count in counts._asdict().items():
                drafts.add_metric((drafter, outcome), count)
        yield drafts
        # An autoscaler cannot divide one metric by another, and the slots differ by device.
        demand = totals.demand if totals.slots else None
        for name, help, value in (
            ("requests_running", "Requests that hold a slot.", totals.running),
            ("requests_waiting", "Requests in the queue.", totals.waiting),
            ("slots", "Requests that may run at once.", totals.slots),
            ("slot_demand_ratio", "Running and waiting requests for each slot.", demand),
            (
                "kv_cache_usage_ratio",
                "The running requests' share of the KV cache.",
                engine.cache_use,
            ),
        ):
            if value is not None:
                yield GaugeMetricFamily(f"tokenwire_{name}", help, value)
        if about := totals.about_model:
            yield _info("tokenwire_model_info", "What is served.", about)
            yield _adapters_info(totals.adapters)

    def _gen_ai_labels(self, record: Record) -> tuple[str, str, str]:
        return record.operation, "tokenwire", self._model_name


def _adapters_info(names: Collection[str]) -> Metric:
    """The labels are those that an inference gateway's endpoint picker reads.

    It takes "running" to mean loaded. Below `max_lora` it would count on the replica to load
    another adapter, which none does.
    """
    labels = {"running_lora_adapters": ",".join(sorted(names)), "max_lora": str(len(names))}
    return _info("tokenwire_adapters_info", "The loaded adapters, and their number.", labels)


def _info(name: str, help: str, labels: Mapping[str, str]) -> Metric:
    gauge = GaugeMetricFamily(name, help, labels=list(labels))
    gauge.add_metric(list(labels.values()), 1)
    return gauge
