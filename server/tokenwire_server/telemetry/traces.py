"""OpenTelemetry spans, set up by the standard `OTEL_*` variables.

A call's spans are made from its record once it has ended, so they cost the stream nothing.
"""

import logging
import os
import time
from importlib.metadata import entry_points, version
from typing import Any

from opentelemetry import trace
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tokenwire_server.core.errors import StartupError
from tokenwire_server.telemetry.record import Record

log = logging.getLogger(__name__)

_DEFAULT_PROPAGATORS = ("tracecontext", "baggage")
_OTLP_EXPORTERS = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}
# The other statuses are the caller's doing, or a sound answer to overload.
_SERVER_ERRORS = {"DEADLINE_EXCEEDED", "INTERNAL", "UNAVAILABLE", "UNIMPLEMENTED"}


class Traces:
    def __init__(self, model_name: str, exporter_names: list[str]) -> None:
        self._model_name = model_name
        resource = Resource.create({"service.version": version("tokenwire")})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "tokenwire"}))
        # On the global provider, an engine's own spans could record a prompt.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in exporter_names:
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
        self._tracer = self._provider.get_tracer("tokenwire")
        self._propagator = _propagator()

    def ended(self, record: Record) -> str:
        """Make the call's spans, and return the id of their trace."""
        end = time.time_ns()
        start = end - round(record.elapsed() * 1e9)
        span = self._tracer.start_span(
            record.route,
            self._propagator.extract(dict(record.headers)),
            trace.SpanKind.SERVER,
            {key: value for key, value in self._attributes(record).items() if value is not None},
            start_time=start,
        )
        if record.status in _SERVER_ERRORS:
            span.set_status(trace.StatusCode.ERROR, record.reason or record.status)
        for name, *times in record.phases():
            began, ended = (start + round(seconds * 1e9) for seconds in times)
            inside = trace.set_span_in_context(span)
            self._tracer.start_span(name, inside, start_time=began).end(ended)
        span.end(end)
        return trace.format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """Send what is left. This blocks while the collector is out of reach."""
        self._provider.shutdown()

    def _attributes(self, record: Record) -> dict[str, Any]:
        attributes = _transport_attributes(record)
        attributes["error.type"] = None if record.status == "OK" else record.reason or record.status
        attributes["tokenwire.tenant"] = record.tenant.name or None
        if record.sampling or record.prompt_tokens:
            attributes |= {
                "gen_ai.operation.name": record.operation,
                "gen_ai.provider.name": "tokenwire",
                "gen_ai.request.model": self._model_name,
                "gen_ai.response.id": record.request_id,
                "gen_ai.usage.input_tokens": record.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
            }
        if sampling := record.sampling:
            finish_reasons = [reason.lower() for reason in record.finish_reasons]
            attributes |= {
                "gen_ai.request.choice.count": record.choices,
                "gen_ai.request.max_tokens": record.max_tokens,
                "gen_ai.request.temperature": sampling.temperature,
                "gen_ai.request.top_p": sampling.top_p,
                "gen_ai.response.finish_reasons": finish_reasons or None,
                "gen_ai.usage.output_tokens": record.completion_tokens,
                "tokenwire.resumed": record.resumed,
            }
        return attributes


def _transport_attributes(record: Record) -> dict[str, Any]:
    if record.protocol == "http":
        return {
            "http.request.method": record.route.partition(" ")[0],
            "http.route": record.method,
            "http.response.status_code": record.http_status,
        }
    return {
        "rpc.system.name": record.protocol,
        "rpc.method": record.route,
        "rpc.status_code": record.status,
    }


def _propagator() -> CompositePropagator:
    """`opentelemetry.propagate` cannot even be imported if a listed propagator is missing."""
    listed = os.environ.get("OTEL_PROPAGATORS", "").lower().replace(",", " ").split()
    if "none" in listed:
        return CompositePropagator([])
    installed = entry_points(group="opentelemetry_propagator")
    for name in listed:
        if name not in installed.names:
            log.warning("OTEL_PROPAGATORS: %s is not installed, and is ignored", name)
    names = [name for name in listed if name in installed.names] or _DEFAULT_PROPAGATORS
    return CompositePropagator([installed[name].load()() for name in names])


def _exporter(name: str) -> Any:
    if name == "otlp":
        variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
        protocol = next(filter(None, map(os.environ.get, variables)), "grpc").strip()
        if protocol not in _OTLP_EXPORTERS:
            hint = "use grpc or http/protobuf"
            raise StartupError(f"the OTLP protocol {protocol} is unknown; {hint}")
        name = _OTLP_EXPORTERS[protocol]
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        return entry.load()()
    raise StartupError(f"OTEL_TRACES_EXPORTER: {name} is not installed; use otlp or console")
