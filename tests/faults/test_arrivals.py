"""Requests that arrive slowly, never or behind another are bounded, and cost only their tenant."""

import json
import queue
import select
import socket
from contextlib import ExitStack
from http.client import HTTPResponse

import grpc
import pytest

from tests.support.http_client import COMPLETIONS, answer_text, body_for, connect
from tests.support.servers import TIMEOUT, eventually
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_server.api.grpc import arrivals
from tokenwire_server.core import limits
from tools.ports import free_port

COMPLETE = "/tokenwire.v1.GenerationService/Complete"
REFLECT = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
REQUEST = pb.GenerateRequest(prompt="Go", stopping={"max_tokens": 3})


@pytest.fixture
def serve(scripted):
    def start(**settings):
        settings |= {"http_listen": (f"127.0.0.1:{free_port()}",), "tenant_header": "x-tenant"}
        return scripted(settings=settings, context_length=2**24, cache_tokens=2**24)

    return start


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def send(stack):
    """Give a function that sends bytes on a new connection."""

    def start(server, data):
        (connection := connect(server)).connect()
        connection.sock.sendall(data)
        return stack.enter_context(connection.sock)

    return start


@pytest.fixture
def withhold(stack):
    """Give a function that opens a gRPC call, and the queue from which it takes its request."""

    def start(server, tenant, method=COMPLETE):
        requests = queue.Queue()
        stack.callback(requests.put, None)
        rpc = server.channel.stream_unary(method, pb.GenerateRequest.SerializeToString)
        call = rpc.future(iter(requests.get, None), metadata=[("x-tenant", tenant)])
        stack.callback(call.cancel)
        return call, requests

    return start


def posted(tenant="a", max_tokens=3, padding=0):
    body = json.dumps(body_for(COMPLETIONS, "Go", max_tokens)) + " " * padding
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nhost: a\r\nx-tenant: {tenant}\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n{body}".encode()


def response_of(connection):
    (response := HTTPResponse(connection)).begin()
    return response


def answered(connections):
    return select.select(connections, [], [], 0)[0]


@pytest.mark.parametrize("padding", [0, 2**20], ids=["small", "large"])
def test_a_pipelined_request_and_then_a_close_stops_the_work(serve, send, padding):
    model, server = serve()
    connection = send(server, posted(max_tokens=10**7))
    server.wait_for_load(running=1)
    connection.sendall(posted(padding=padding))
    connection.close()
    server.wait_for_load(running=0)
    eventually(lambda: not model.backend.open_jobs)


def test_pipelined_requests_are_answered_in_order(serve, send):
    model, server = serve()
    model.runner.pause()
    connection = send(server, posted(max_tokens=1))
    server.wait_for_load(running=1)
    connection.sendall(
        posted(max_tokens=2) + posted().replace(b"host", b"connection: close\r\nhost")
    )
    model.runner.resume()
    with connection.makefile("rb") as file:
        texts = [part.partition(b'"')[0] for part in file.read().split(b'"text":"')[1:]]
    assert texts == [b"a", b"aa", b"aaa"]


def test_too_much_pipelined_data_closes_the_connection_after_the_open_response(serve, send):
    model, server = serve()
    model.runner.pause()
    connection = send(server, posted())
    server.wait_for_load(running=1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
    connection.sendall(posted(padding=2**24))  # The buffers cannot hold it, so the server reads.
    model.runner.resume()
    response = response_of(connection)
    assert response.headers["connection"] == "close"


def test_small_half_sent_bodies_share_the_bound_and_the_largest_holder_gives_way(
    serve, send, monkeypatch
):
    monkeypatch.setattr(limits, "BACKLOG_BYTES", 10 * (10_100 + 32 * 2**10))
    _, server = serve()
    slow = send(server, posted("modest", padding=10_000)[:-1])
    flood = [send(server, posted("greedy", padding=10_000)[:-1]) for _ in range(30)]
    eventually(lambda: len(answered(flood)) == 21)
    assert {response_of(each).status for each in answered(flood)} == {429}
    slow.sendall(b" ")
    for connection in (slow, send(server, posted("modest", padding=40_000))):
        assert answer_text(COMPLETIONS, json.load(response_of(connection))) == "aaa"


def test_a_grpc_call_whose_request_never_arrives_ends(serve, withhold):
    _, server = serve(stall_seconds=0.2)
    call, _ = withhold(server, "a")
    assert call.exception(TIMEOUT).code() is grpc.StatusCode.ABORTED
    assert call.details() == "the request did not arrive in 0.2 seconds"


def test_grpc_calls_that_are_being_read_are_bounded_and_the_largest_holder_gives_way(
    serve, withhold, monkeypatch
):
    monkeypatch.setattr(arrivals, "_PERMIT_SECONDS", 0.05)
    _, server = serve()
    slow, requests = withhold(server, "modest")
    flood = [withhold(server, "greedy")[0] for _ in range(50)]
    eventually(lambda: sum(call.done() for call in flood) == 50 - 31)
    assert {call.code() for call in flood if call.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    requests.put(REQUEST)
    requests.put(None)
    assert pb.CompleteResponse.FromString(slow.result(TIMEOUT)).choices[0].text == "aaa"


def test_a_tenant_waits_only_for_its_own_grpc_calls_and_loses_none(serve, withhold, monkeypatch):
    monkeypatch.setattr(arrivals, "_PERMIT_SECONDS", 2 * TIMEOUT)
    _, server = serve()
    burst = [withhold(server, "busy") for _ in range(50)]
    other = server.stub.Complete(REQUEST, TIMEOUT, [("x-tenant", "other")])
    assert other.choices[0].text == "aaa"
    for call, requests in burst:
        assert not call.done()
        requests.put(REQUEST)
        requests.put(None)
    assert all(call.result(TIMEOUT) for call, _ in burst)


def test_reflection_streams_that_await_a_request_are_bounded(serve, withhold):
    _, server = serve()
    streams = [withhold(server, "a", REFLECT)[0] for _ in range(40)]
    eventually(lambda: sum(call.done() for call in streams) == 8)
    assert {call.code() for call in streams if call.done()} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
