"""More connections than the process has files for break nothing, and idle ones make room."""

import os
import resource
import socket
import ssl
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import grpc
import pytest

from tests.release.releases import write_metadata
from tests.support.certificates import Pki
from tests.support.http_client import COMPLETIONS, Call, answer_text, body_for
from tests.support.servers import TIMEOUT, TOKENWIRE, ServerProcess, eventually
from tokenwire.v1 import generation_pb2 as pb
from tokenwire.v1.generation_pb2_grpc import GenerationServiceStub
from tokenwire_server.api import sockets
from tokenwire_server.api.grpc import server as grpc_server
from tokenwire_server.api.http import listener
from tools.ports import free_port
from tools.workspace import ROOT

FLOOD = 1100


@pytest.fixture
def connect():
    """Give a function that opens a connection which says nothing."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < hard < 4 * FLOOD:
        pytest.skip(f"the test needs {4 * FLOOD} open files, and the hard limit is {hard}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * FLOOD), hard))
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(socket.create_connection(address_of(url), TIMEOUT))


@pytest.fixture
def small(scripted, monkeypatch):
    """Give a server that has room for 8 connections over HTTP, and as many over gRPC."""
    monkeypatch.setattr(sockets, "_raise_file_limit", lambda: 32)
    return scripted(settings={"http_listen": (f"127.0.0.1:{free_port()}",)})


def address_of(url):
    return "127.0.0.1", urlsplit(url).port


def test_a_flood_of_each_port_leaves_grammars_tls_tokens_and_probes_working(tmp_path, connect):
    write_metadata(tmp_path, "plugin", "1", {"tokenwire.backends": {"c": "plugin_backend:create"}})
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT / "examples"), *sys.path])}
    pki, tokens = Pki(tmp_path), tmp_path / "tokens"
    tokens.write_text("first\n")
    flags = [f"--tls-cert={pki.cert}", f"--tls-key={pki.key}", f"--token-file={tokens}"]
    flags += ["--http-listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"]
    command = ("sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *TOKENWIRE)
    credentials = grpc.ssl_channel_credentials(pki.ca.read_bytes())
    with (
        ServerProcess("counting", "--backend=c", *flags, env=env, command=command) as server,
        grpc.secure_channel(server.target, credentials, [("grpc.enable_http_proxy", 0)]) as channel,
    ):

        def complete(regex, token):
            request = pb.GenerateRequest(prompt="a", constraint={"regex": regex})
            metadata = [("authorization", f"Bearer {token}")]
            response = GenerationServiceStub(channel).Complete(request, TIMEOUT, metadata)
            return response.choices[0].text

        assert complete("[a-z]{3}", "first") == "bcd"
        metrics = server.wait_for_log(r"metrics on (\S+)/metrics")[1]
        for url in (f"//{server.target}", server.url, metrics):
            for _ in range(FLOOD):
                connect(url)
        tokens.write_text("second\n")
        assert complete("[a-z]{4}", "second") == "bcde"
        tls = ssl.create_default_context(cafile=pki.ca)
        call = Call(
            server, COMPLETIONS, body_for(COMPLETIONS, "a"), {"x-api-key": "second"}, tls=tls
        )
        assert answer_text(COMPLETIONS, call.json) == "bcd"
        assert Call(metrics, "/health").status == 200
        assert complete("[a-z]{3}", "second") == "bcd"
        assert "each port takes 224 connections" in server.log
        assert not any(word in server.log for word in ("Traceback", "WARNING", "ERROR"))


def test_a_burst_of_real_callers_above_the_limit_waits_and_loses_nothing(small):
    _, server = small
    calls = [Call(server, COMPLETIONS, body_for(COMPLETIONS)) for _ in range(24)]
    assert [answer_text(COMPLETIONS, call.json) for call in calls] == ["aaa"] * 24


def test_strangers_evict_each_other_and_neither_a_call_nor_a_callers_idle_connection(
    small, connect
):
    model, server = small
    idle = Call(server, COMPLETIONS, body_for(COMPLETIONS))
    idle.response.read()
    model.runner.pause()
    running = Call(server, COMPLETIONS, body_for(COMPLETIONS))
    server.wait_for_load(running=1)
    strangers = [connect(server.url) for _ in range(12)]
    assert Call(server, "/health").status == 200
    assert strangers[0].recv(1) == b""
    model.runner.resume()
    assert answer_text(COMPLETIONS, running.json) == "aaa"
    idle.connection.request("GET", "/health")
    assert idle.connection.getresponse().status == 200


def test_idle_connections_are_bounded_where_files_are_plenty(scripted, monkeypatch, connect):
    monkeypatch.setattr(listener, "_MAX_EVICTABLE", 4)
    _, server = scripted(settings={"http_listen": (f"127.0.0.1:{free_port()}",)})
    oldest, *_ = [connect(server.url) for _ in range(5)]
    assert oldest.recv(1) == b""


def test_grpc_connections_that_go_unused_under_a_low_limit_are_closed(
    scripted, monkeypatch, connect
):
    monkeypatch.setattr(grpc_server, "_HANDSHAKE_MS", 500)
    monkeypatch.setattr(grpc_server, "_IDLE_MS", 200)
    monkeypatch.setattr(sockets, "_raise_file_limit", lambda: 1024)
    address = f"127.0.0.1:{free_port()}"
    _, server = scripted(settings={"listen": [address]})
    silent, idle = connect(f"//{address}"), connect(f"//{address}")
    idle.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0]))
    for connection in (silent, idle):
        eventually(lambda connection=connection: connection.recv(4096) == b"")
    assert server.client.complete("Go", max_tokens=3).text == "aaa"
