"""Health checks and scrapes, which need no token, and what a stranger can hold through them."""

import gzip
import queue
import socket
import threading
import tracemalloc
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.scripted import ScriptedModel
from tests.support.servers import TIMEOUT, ServerThread, eventually
from tools.ports import free_port

SERVING, NOT_SERVING = map(
    health_pb2.HealthCheckResponse.ServingStatus.Value, ("SERVING", "NOT_SERVING")
)
HEAD = b"GET / HTTP/1.1\r\nHost: a\r\nAccept: "
READINESS = health_pb2.HealthCheckRequest()


def get(port, path, **headers):
    with closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
        connection.request(
            "GET", path, headers={k.replace("_", "-"): v for k, v in headers.items()}
        )
        response = connection.getresponse()
        return response.status, response.read()


@pytest.fixture
def port(scripted):
    """Give the metrics port of a server that is ready."""
    port = free_port()
    scripted(settings={"metrics_listen": f"127.0.0.1:{port}"})
    return port


def test_http_and_the_list_agree_with_readiness_through_a_load_and_a_drain(byte_level):
    model, port = ScriptedModel(byte_level), free_port()
    model.may_load.clear()
    settings = {"metrics_listen": f"127.0.0.1:{port}", "drain_delay": TIMEOUT}
    with ServerThread(model.backend, wait=False, **settings) as server:

        def probe():
            request = health_pb2.HealthListRequest()
            listed = health_pb2_grpc.HealthStub(server.channel).List(request, wait_for_ready=True)
            assert listed.statuses["liveness"].status == SERVING
            assert listed.statuses["tokenwire.v1.GenerationService"] == listed.statuses[""]
            assert get(port, "/metrics")[0] == 200
            return listed.statuses[""].status, get(port, "/health")[0]

        assert probe() == (NOT_SERVING, 503)
        model.may_load.set()
        eventually(server.is_ready)
        assert probe() == (SERVING, 200)
        server.signal()
        eventually(lambda: not server.is_ready())
        assert probe() == (NOT_SERVING, 503)


def test_a_scrape_chooses_its_path_format_encoding_and_names(port):
    for path in ("/", "/metrics", "/any/other"):
        assert b"\ntokenwire_slots 4.0\n" in get(port, path)[1]
    accept = "application/openmetrics-text; version=1.0.0"
    _, body = get(port, "/metrics", Accept=accept, Accept_Encoding="gzip")
    assert gzip.decompress(body).endswith(b"# EOF\n")
    _, body = get(port, "/metrics?name[]=tokenwire_resumed_requests_total")
    assert body.count(b"# TYPE") == 1


def test_idle_connections_get_no_thread_and_make_way_for_a_scrape(port, caplog):
    threads = set(threading.enumerate())
    with ExitStack() as stack:
        address = ("127.0.0.1", port)
        idle = [stack.enter_context(socket.create_connection(address, TIMEOUT)) for _ in range(160)]
        assert get(port, "/health")[0] == 200
        assert len(set(threading.enumerate()) - threads) < 10
        assert idle[0].recv(1) == b""
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize(
    "sent", [b"\xff\r\n\r\n", HEAD + b"a" * 2**14, HEAD + b"\xff\r\n\r\n"], ids=len
)
def test_a_malformed_or_long_http_request_is_refused_in_silence(port, caplog, sent):
    with socket.create_connection(("127.0.0.1", port), TIMEOUT) as connection:
        connection.sendall(sent)
        assert connection.recv(100).startswith(b"HTTP/1.1 400 ")
    assert "Traceback" not in caplog.text


def test_a_long_health_name_is_refused_and_not_kept(scripted):
    _, server = scripted()
    health = health_pb2_grpc.HealthStub(server.channel)
    request = health_pb2.HealthCheckRequest(service="a" * (2**23 - 8))
    tracemalloc.start()
    try:
        for call in [health.Check.future(request), *(health.Watch(request) for _ in range(4))]:
            assert call.code() is grpc.StatusCode.INVALID_ARGUMENT
            assert "at most 1024 bytes" in call.details()
        eventually(lambda: tracemalloc.get_traced_memory()[0] < 2**23)
    finally:
        tracemalloc.stop()


def test_health_calls_that_send_no_request_make_way_for_a_probe(scripted, caplog):
    _, server = scripted()
    check, nothing = server.channel.stream_unary("/grpc.health.v1.Health/Check"), queue.Queue()
    calls = [check.future(iter(nothing.get, None)) for _ in range(40)]
    try:
        eventually(lambda: sum(call.done() for call in calls) >= 8)
        assert server.client.health()
        assert {call.code() for call in calls if call.done()} == {
            grpc.StatusCode.RESOURCE_EXHAUSTED
        }
    finally:
        for call in calls:
            call.cancel()
            nothing.put(None)
    assert server.client.health()
    assert "Traceback" not in caplog.text


def test_a_watch_above_the_limit_soon_replaces_the_oldest(scripted, caplog):
    _, server = scripted()
    health = health_pb2_grpc.HealthStub(server.channel)

    def watch():
        call = health.Watch(READINESS)
        with suppress(grpc.RpcError):
            return next(call).status == SERVING and call

    oldest, *others = (watch() for _ in range(2048))
    assert all(others)
    assert not oldest.done()
    newest = eventually(watch)
    assert oldest.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "2048 watches" in oldest.details()
    server.signal()
    assert next(newest).status == next(others[0]).status == NOT_SERVING
    assert "Traceback" not in caplog.text
