"""Metrics, traces, JSON logs and load reports, each read by its real consumer."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes, rpc_attributes
from opentelemetry.semconv.attributes import http_attributes

from tests.support.http_client import COMPLETIONS, Call
from tests.support.reference import user
from tests.support.servers import (
    TIMEOUT,
    ServerProcess,
    eventually,
    refused,
    run_command,
    tokens_of,
)
from tokenwire import Client
from tokenwire.v1 import generation_pb2 as pb
from tools.artifacts import gguf_model
from tools.ports import free_port
from tools.programs import promtool_program
from tools.workspace import ROOT

METRICS, HTTP = ("--metrics-listen", "127.0.0.1:0"), ("--http-listen", "127.0.0.1:0")
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture(scope="module")
def used(reference):
    """Give the metrics of a server while it works, and after a known set of calls."""
    sizes = ("--max-concurrent=1", "--max-queue=1", "--context-length=512", "--cache-tokens=512")
    with ServerProcess(gguf_model("f32"), *METRICS, *sizes, "--served-name=smol") as server:
        client = server.client
        answer = client.complete(messages=user("Hi"), max_tokens=5, min_tokens=5)
        with refused("INVALID_ARGUMENT", "INVALID_FIELD"):
            list(client.generate("a", top_p=2))
        client.tokenize("a")
        after_three = server.metrics()

        endless = pb.GenerateRequest(tokens={"ids": [300] * 128}, stopping={"suppress_eos": True})
        running = server.stub.Generate(endless)
        next(running)
        queued = server.stub.Generate(endless)
        eventually(lambda: server.metrics()("tokenwire_requests_waiting"))
        eventually(lambda: server.metrics()("tokenwire_kv_cache_usage_ratio") >= 128 / 512)
        with refused("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
            client.complete("a")
        busy = server.metrics()
        queued.cancel()
        running.cancel()
        eventually(lambda: not server.metrics()("tokenwire_kv_cache_usage_ratio"))
        return answer, after_three, busy, server.metrics()


def test_the_metrics_count_what_happened(used, reference):
    answer, metrics, busy, idle = used
    requests = "tokenwire_requests_total"
    assert metrics(requests) == 3
    assert metrics(requests, method="Complete", status="OK", finish_reason="MAX_TOKENS") == 1
    assert metrics(requests, method="Generate", reason="INVALID_FIELD") == 1
    tokens = [metrics("tokenwire_tokens_total", gen_ai_token_type=t) for t in ("input", "output")]
    assert tokens == [len(reference.ids(user("Hi"))), 5]
    chat = {"gen_ai_operation_name": "chat", "gen_ai_request_model": "smol"}
    timing = answer.choices[0].timing
    first, total = (t.ToNanoseconds() / 1e9 for t in (timing.first_token, timing.total))
    for name, seconds in (("to_first_token", first), ("per_output_token", (total - first) / 4)):
        assert metrics(f"gen_ai_server_time_{name}_seconds_count", **chat) == 1
        assert metrics(f"gen_ai_server_time_{name}_seconds_sum") == pytest.approx(seconds)
    assert metrics("gen_ai_server_request_duration_seconds_count", error_type="") == 1
    assert metrics("tokenwire_queue_duration_seconds_count") == 1
    [info] = metrics.samples("tokenwire_model_info", model="smol", backend="transformers")
    assert {"tokenwire_version", "transformers_version"} <= info.labels.keys()

    gauges = ("tokenwire_requests_running", "tokenwire_requests_waiting")
    assert [*map(busy, gauges), *map(idle, gauges)] == [1, 1, 0, 0]
    assert 0.25 <= busy("tokenwire_kv_cache_usage_ratio") <= 1
    assert busy(requests, status="RESOURCE_EXHAUSTED") == 1
    assert idle(requests, status="CANCELLED") == 2


def test_promtool_accepts_the_metrics(used):
    if not (promtool := promtool_program()):
        pytest.skip("this needs promtool, or apt to fetch it")
    result = run_command("check", "metrics", stdin=used[-1].text, command=[promtool])
    assert (result.returncode, result.stderr) == (0, "")


def test_the_manual_lists_every_metric(used):
    served = set(re.findall(r"# TYPE ((?:tokenwire|gen_ai)\w+)", used[-1].text))
    page = (ROOT / "docs/telemetry.md").read_text()
    assert set(re.findall(r"^\| `((?:tokenwire|gen_ai)_\w+)` ", page, re.MULTILINE)) == served


@pytest.fixture
def collector():
    """Run an OTLP receiver from the protocol's stubs. Give its variables and what it received."""
    exports = []

    class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.extend(request.resource_spans)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Receiver(), server)
    endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "no_proxy": "127.0.0.1"}, exports
    server.stop(0)


def spans_of(exports):
    return {s.name: s for export in exports for scope in export.scope_spans for s in scope.spans}


def conventional_names():
    constants = vars(rpc_attributes) | vars(gen_ai_attributes)
    return {value for name, value in constants.items() if name.startswith(("RPC_", "GEN_AI_"))}


def test_a_span_continues_the_callers_trace_and_is_sent_before_the_exit(gguf, collector):
    variables, exports = collector
    variables |= {"OTEL_SERVICE_NAME": "writer", "OTEL_BSP_SCHEDULE_DELAY": str(TIMEOUT * 1000)}
    variables |= {"OTEL_PROPAGATORS": "b3,tracecontext"}
    request = pb.GenerateRequest(tokens={"ids": [5, 6]}, request_id="traced")
    request.stopping.min_tokens = request.stopping.max_tokens = 3
    with ServerProcess(gguf, env=variables) as server:
        headers = [("traceparent", f"00-{TRACE}-{PARENT}-01")]
        assert len(tokens_of(server.stub.Generate(request, metadata=headers))) == 3
        server.stub.Complete(request, metadata=[("traceparent", f"00-{TRACE}-{PARENT}-00")])
        assert server.logged("traced")["trace_id"] == TRACE
        assert "WARNING OTEL_PROPAGATORS: b3 is not installed" in server.log
    spans = spans_of(exports)
    call = spans.pop("tokenwire.v1.GenerationService/Generate")
    assert (call.trace_id.hex(), call.parent_span_id.hex()) == (TRACE, PARENT)
    values = {pair.key: pair.value for pair in (*call.attributes, *exports[0].resource.attributes)}
    assert values["service.name"].string_value == "writer"
    assert {key for key in values if key.startswith(("rpc.", "gen_ai."))} <= conventional_names()
    assert values[rpc_attributes.RPC_STATUS_CODE].string_value == "OK"
    for key, choices in (
        (rpc_attributes.RPC_SYSTEM_NAME, rpc_attributes.RpcSystemNameValues),
        (gen_ai_attributes.GEN_AI_OPERATION_NAME, gen_ai_attributes.GenAiOperationNameValues),
    ):
        assert values[key].string_value in {choice.value for choice in choices}
    assert values["gen_ai.usage.input_tokens"].int_value == 2
    assert values["gen_ai.usage.output_tokens"].int_value == 3
    assert list(spans) == ["queue", "prefill", "decode"]  # The call that was not sampled has none.
    for phase in spans.values():
        assert phase.parent_span_id == call.span_id
        assert call.start_time_unix_nano <= phase.start_time_unix_nano <= phase.end_time_unix_nano


def test_an_http_call_has_the_same_span_metrics_and_log_line(gguf, collector):
    variables, exports = collector
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "x-request-id": "traced"}
    with ServerProcess(gguf, *METRICS, *HTTP, env=variables) as server:
        answer = Call(
            server, COMPLETIONS, {"prompt": [5, 6], "max_tokens": 3, "min_tokens": 3}, headers
        )
        assert answer.headers["x-request-id"] == "traced"
        assert server.logged("traced")["trace_id"] == TRACE
        metrics = server.metrics()
    outcome = {"method": COMPLETIONS, "status": "OK", "finish_reason": "MAX_TOKENS"}
    assert metrics("tokenwire_requests_total", **outcome) == 1
    assert metrics("gen_ai_server_time_to_first_token_seconds_count") == 1
    spans = spans_of(exports)
    call = spans.pop(f"POST {COMPLETIONS}")
    assert (call.trace_id.hex(), call.parent_span_id.hex()) == (TRACE, PARENT)
    values = {pair.key: pair.value for pair in call.attributes}
    assert values[http_attributes.HTTP_ROUTE].string_value == COMPLETIONS
    assert values[http_attributes.HTTP_RESPONSE_STATUS_CODE].int_value == 200
    assert values["gen_ai.usage.output_tokens"].int_value == 3
    assert list(spans) == ["queue", "prefill", "decode"]


def test_no_text_or_token_reaches_logs_metrics_or_traces(collector, tmp_path):
    variables, exports = collector
    (tmp_path / "tokens").write_text("plugh")
    loop = ("tests.support.loops:quotes_its_prompt", "--backend=python", "--loop-text=delta")
    flags = (*METRICS, *HTTP, "--log-format=json", "--token-file", tmp_path / "tokens")
    with ServerProcess(*loop, *flags, env=variables, cwd=ROOT) as server:
        with Client(server.target, token="plugh") as client:
            assert client.complete("xyzzy", stop="xyzzy!", request_id='a"\n{').text == "xyzzy"
            with refused("INTERNAL", "JOB_FAILED"):
                client.complete("raise xyzzy")
            with refused("NOT_FOUND", "UNKNOWN_MODEL"):
                client.complete("a", model="xyzzy")
        with (
            Client(server.target, token="xyzzy") as client,
            refused("UNAUTHENTICATED", "BAD_TOKEN"),
        ):
            client.get_model()
        key = {"x-api-key": "plugh"}
        statuses = [
            Call(server, COMPLETIONS, {"prompt": "xyzzy", "xyzzy": 1}, key).status,
            Call(server, COMPLETIONS, {"prompt": "raise xyzzy"}, key).status,
            Call(server, COMPLETIONS, b"xyzzy", key).status,
            Call(server, "/v1/models/xyzzy?xyzzy", headers=key).status,
            Call(server, "/xyzzy", headers=key, verb="XYZZY").status,
            Call(server, "/v1/models", headers={"x-api-key": "xyzzy"}).status,
        ]
        assert statuses == [200, 500, 400, 404, 404, 401]
        metrics = server.metrics()
        server.process.terminate()
        assert server.process.wait(TIMEOUT) == 0
        log = server.log
    assert metrics("tokenwire_requests_total", status="UNAUTHENTICATED") == 2
    assert spans_of(exports)
    assert not re.search("xyzzy|plugh", f"{log} {metrics.text} {exports}")
    entries = [json.loads(line) for line in log.splitlines()]
    first = next(entry for entry in entries if entry["message"] == "request")
    assert (first["request_id"], first["status"], first["level"]) == ('a"\n{', "OK", "INFO")
    assert any("in quotes_its_prompt" in entry["message"] for entry in entries)


def test_telemetry_that_cannot_start_is_named(gguf, fails_to_start):
    assert "expected HOST:PORT" in fails_to_start(gguf, "--metrics-listen=9090")
    assert "not installed" in fails_to_start(gguf, env={"OTEL_TRACES_EXPORTER": "pigeon"})
    failure = run_command("serve", "absent.gguf", "--log-format=json", "--listen=127.0.0.1:0")
    assert json.loads(failure.stderr.splitlines()[-1])["level"] == "CRITICAL"


def test_grpcs_weighted_round_robin_sends_less_to_a_busy_replica(scripted):
    ports = [free_port(), free_port()]
    _, busy = scripted(slots=8, context_length=2**24, settings=on_port(ports[0], "busy"))
    scripted(slots=8, settings=on_port(ports[1], "idle"))
    endless = pb.GenerateRequest(prompt="Go", output={"min_chunk_tokens": 2**24})
    hogs = [busy.stub.Generate(endless) for _ in range(7)]
    busy.wait_for_load(running=7)
    policy = {"weighted_round_robin": {"blackoutPeriod": "0s", "weightUpdatePeriod": "0.1s"}}
    options = [
        ("grpc.service_config", json.dumps({"loadBalancingConfig": [policy]})),
        ("grpc.enable_http_proxy", 0),
    ]
    with Client("ipv4:" + ",".join(f"127.0.0.1:{p}" for p in ports), options=options) as client:

        def calls_to_busy():
            answers = [client.complete("a", max_tokens=1) for _ in range(40)]
            return [answer.choices[0].start.model for answer in answers].count("busy")

        eventually(lambda: 0 < calls_to_busy() <= 8)  # Without load reports, it stays at 20.
    for hog in hogs:
        hog.cancel()


def on_port(port, name):
    return {"listen": (f"127.0.0.1:{port}",), "served_name": name}
