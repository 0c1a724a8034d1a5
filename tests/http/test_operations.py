"""What operators rely on: health, the drain, TLS, tokens, sockets, CORS and load reports."""

import base64
import os
import socket
import ssl
import stat
from http.client import HTTPException

import anthropic
import openai
import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from tests.http.conftest import anthropic_client, openai_client
from tests.support.certificates import Pki
from tests.support.http_client import COMPLETIONS, Call, body_for, streamed_text
from tests.support.scripted import ScriptedModel
from tests.support.servers import TIMEOUT, ServerThread, eventually
from tokenwire_server.app.server import Server
from tokenwire_server.core.errors import StartupError
from tokenwire_server.settings import Settings
from tools.ports import free_port

STREAM = body_for(COMPLETIONS, stream=True)
PAGE = "https://app.example"


def health(server):
    return [Call(server, path).status for path in ("/health", "/health?service=liveness")]


def test_health_agrees_with_grpc_from_loading_to_the_drain(byte_level):
    model = ScriptedModel(byte_level)
    model.may_load.clear()
    settings = {"http_listen": (f"127.0.0.1:{free_port()}",), "drain_delay": TIMEOUT}
    with ServerThread(model.backend, wait=False, **settings) as server:
        eventually(lambda: server.client.health("liveness"))
        assert (health(server), server.is_ready()) == ([503, 200], False)
        early = Call(server, COMPLETIONS, STREAM)
        assert (early.status, early.headers["tokenwire-retry"]) == (503, "safe")
        model.may_load.set()
        eventually(server.is_ready)
        assert health(server) == [200, 200]
        server.signal()
        eventually(lambda: not server.is_ready())
        assert health(server) == [503, 200]
        late = Call(server, COMPLETIONS, STREAM)
        assert (late.status, late.headers["connection"]) == (200, "close")


def test_a_drain_refuses_new_and_queued_calls_and_finishes_running_ones(serve):
    model, server = serve(slots=1)
    idle = Call(server, "/health")
    assert idle.status == 200
    model.runner.pause()
    running = Call(server, COMPLETIONS, STREAM)
    server.wait_for_load(running=1)
    queued = Call(server, COMPLETIONS, STREAM)
    server.wait_for_load(running=1, waiting=1)
    server.signal()
    assert (queued.status, queued.error["code"]) == (503, "shutting_down")
    assert Call(server, COMPLETIONS, STREAM).status == 503
    model.runner.resume()
    assert (streamed_text(COMPLETIONS, running.events), running.events[-1]) == ("aaa", "[DONE]")
    assert server.exit_status.result(TIMEOUT) == 0
    with pytest.raises(ConnectionRefusedError):
        Call(server, "/health")


def test_what_outlasts_the_drain_ends_with_an_error(serve):
    _, server = serve({"drain_seconds": 0.1}, context_length=2**24)
    call = Call(server, COMPLETIONS, STREAM | {"max_tokens": 10**7})
    assert call.status == 200
    server.signal()
    assert call.events[-1]["error"]["code"] == "shutting_down"


def test_an_old_connection_closes_after_its_next_response(serve):
    _, server = serve({"connection_seconds": 0.05})
    connection = Call(server, "/health").connection

    def is_closed():
        (response := connection.getresponse()).read()
        if not response.will_close:
            connection.request("GET", "/health")
        return response.will_close

    assert eventually(is_closed)


def tls_context(trusted, identity=None):
    context = ssl.create_default_context(cafile=trusted.ca)
    if identity:
        context.load_cert_chain(identity.cert, identity.key)
    return context


def connects(server, context):
    try:
        return Call(server, "/health", tls=context).status == 200
    except (OSError, HTTPException):
        return False


def test_certificates_and_authorities_rotate_under_an_open_stream(serve, tmp_path, caplog):
    old, new, caller, successor = (Pki(tmp_path / name) for name in "abcd")
    trusted = tls_context(old, caller)
    files = {"tls_cert": old.cert, "tls_key": old.key, "tls_client_ca": caller.ca}
    model, server = serve({name: str(path) for name, path in files.items()})
    assert connects(server, trusted)
    for stranger in (None, tls_context(old), tls_context(old, successor), tls_context(new, caller)):
        assert not connects(server, stranger)
    model.runner.pause()
    stream = Call(server, COMPLETIONS, STREAM, tls=trusted)
    server.wait_for_load(running=1)
    for path, source in zip(files.values(), (new.cert, new.key, successor.ca), strict=True):
        path.write_bytes(source.read_bytes())
    assert connects(server, tls_context(new, successor))
    assert not connects(server, trusted)
    assert not connects(server, tls_context(new, caller))
    model.runner.resume()
    assert streamed_text(COMPLETIONS, stream.events) == "aaa"
    assert "ERROR" not in caplog.text


def test_a_token_passes_in_either_sdks_header_and_health_needs_none(serve, tmp_path):
    (tokens := tmp_path / "tokens").write_text("first\n")
    _, server = serve({"token_file": str(tokens)})
    for client, error in (
        (openai_client, openai.AuthenticationError),
        (anthropic_client, anthropic.AuthenticationError),
    ):
        assert client(server, api_key="first").models.list().data
        with pytest.raises(error):
            client(server, api_key="second").models.list()
    for path in ("/v1/models", "/absent"):
        for headers in ({}, {"authorization": "Bearer "}, {"x-api-key": ""}, {"x-api-key": "\xff"}):
            call = Call(server, path, headers=headers)
            assert (call.status, call.headers["www-authenticate"]) == (401, "Bearer")
    assert health(server) == [200, 200]
    tokens.write_text("second\n")
    assert openai_client(server, api_key="second").models.list().data


def test_a_unix_socket_has_its_mode_takes_no_tls_and_is_removed(serve, socket_address, tmp_path):
    pki, path = Pki(tmp_path), socket_address.removeprefix("unix:")
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(path)
    settings = {"tls_cert": str(pki.cert), "tls_key": str(pki.key), "socket_mode": "640"}
    addresses = (socket_address, f"localhost:{free_port()}")
    _, server = serve(settings | {"http_listen": addresses})
    assert stat.S_IMODE(os.stat(path).st_mode) == 0o640
    assert streamed_text(COMPLETIONS, Call(server, COMPLETIONS, STREAM).events) == "aaa"
    assert connects(f"https://{addresses[1].replace('localhost', '127.0.0.1')}", tls_context(pki))
    server.signal()
    server.exit_status.result(TIMEOUT)
    assert not os.path.exists(path)


def test_no_page_may_call_unless_its_origin_is_named(serve):
    model, closed = serve()
    _, opened = serve({"cors_origin": ("HTTPS://App.example:443/",)})
    _, public = serve({"cors_origin": ("*",)})
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    for server, origin, allowed in (
        (closed, PAGE, None),
        (opened, PAGE, PAGE),
        (opened, "https://other.example", None),
        (public, PAGE, "*"),
    ):
        preflight = Call(server, COMPLETIONS, headers={"origin": origin, **asks}, verb="OPTIONS")
        call = Call(server, COMPLETIONS, STREAM, {"origin": origin})
        assert (preflight.status == 200, call.status) == (bool(allowed), 200 if allowed else 403)
        assert {each.headers["access-control-allow-origin"] for each in (preflight, call)} == {
            allowed
        }
    assert not model.runner.batches


def test_each_response_reports_the_load_and_names_its_request(serve, caplog):
    caplog.set_level("INFO")
    _, server = serve()
    call = Call(server, COMPLETIONS, STREAM, {"x-request-id": "x" * 200})
    report = base64.b64decode(call.headers["endpoint-load-metrics-bin"], validate=True)
    requests_a_second = UnknownFieldSet(Empty.FromString(report))[0]
    assert (requests_a_second.field_number, requests_a_second.data > 0) == (6, True)
    eventually(lambda: f'request id="{call.headers["x-request-id"]}" status=OK' in caplog.text)
    for given, shown in (("mine", True), ("two\r\nlines", False)):
        call = Call(server, COMPLETIONS, STREAM | {"request_id": given})
        assert (call.status, call.headers["request-id"] == given) == (200, shown)


def test_settings_that_cannot_work_are_named(byte_level, socket_address):
    with pytest.raises(StartupError, match="--cors-origin needs --http-listen"):
        Server(Settings(model="m", cors_origin=(PAGE,)), None)
    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = f"127.0.0.1:{other.getsockname()[1]}"
        for settings, message in (
            ({"http_listen": (socket_address, taken)}, "in use.*change --http-listen"),
            ({"http_listen": ("8000",)}, "expected HOST:PORT or unix:PATH"),
            ({"http_listen": (socket_address,), "cors_origin": ("app.example",)}, "SCHEME://"),
        ):
            server = ServerThread(ScriptedModel(byte_level).backend, wait=False, **settings)
            with pytest.raises(StartupError, match=message):
                server.exit_status.result(TIMEOUT)
    assert not os.path.exists(socket_address.removeprefix("unix:"))
