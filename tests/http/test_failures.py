"""Errors in each API's shape, and what happens when callers or the engine misbehave."""

import select
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead

import anthropic
import openai
import pytest

from tests.http.conftest import anthropic_client, openai_client
from tests.support.http_client import (
    CHAT,
    COMPLETIONS,
    GENERATING,
    MESSAGES,
    RESPONSES,
    Call,
    body_for,
    connect,
    streamed_text,
)
from tests.support.reference import user
from tests.support.servers import TIMEOUT, eventually
from tokenwire_backends import EngineDead
from tokenwire_server.api.http.fields import Fields
from tokenwire_server.core import limits
from tokenwire_server.service import stream

PLAIN = "{{ messages[0].content }}"
ASKED = {"model": "scripted", "messages": user("Hi"), "max_tokens": 50}


def has_response(call):
    return bool(select.select([call.socket], [], [], 0)[0])


def raw(server, data):
    connection = connect(server)
    connection.connect()
    connection.sock.sendall(data)
    return connection.sock


def read_to_end(connection):
    with connection, connection.makefile("rb") as file:
        return file.read().decode()


def test_a_full_queue_is_a_429_with_a_time_to_wait(serve):
    model, server = serve({"max_queue": 0}, slots=1)
    model.runner.pause()
    running = server.client.generate("Go", max_tokens=1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(list, running)
        server.wait_for_load(running=1)
        with pytest.raises(openai.RateLimitError) as first:
            openai_client(server).chat.completions.create(**ASKED, stream=True)
        with pytest.raises(anthropic.RateLimitError) as second:
            anthropic_client(server).messages.create(**ASKED)
        model.runner.resume()
    assert first.value.type == second.value.body["error"]["type"] == "rate_limit_error"
    for headers in (first.value.response.headers, second.value.response.headers):
        assert int(headers["retry-after"]) >= 1
        assert headers["tokenwire-retry"] == "safe"


def test_an_overflow_has_the_words_that_clients_look_for(serve):
    _, server = serve(context_length=16, chat_template=PLAIN)
    long = ASKED | {"messages": user("word " * 20)}
    words = "maximum context length is 16 tokens, so the prompt is too long"
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        openai_client(server).chat.completions.create(**long)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 21 tokens > 15"):
        anthropic_client(server).messages.create(**long)
    hopeless = Call(server, MESSAGES, body_for(MESSAGES, "word " * 10**5))
    assert (hopeless.status, hopeless.headers["tokenwire-error"]) == (400, "PROMPT_TOO_LONG")


def test_a_wrong_route_says_what_there_is(serve):
    _, server = serve()
    missing = Call(server, "/chat/completions", {})
    assert (missing.status, CHAT in missing.error["message"]) == (404, True)
    fetched = Call(server, CHAT)
    assert (fetched.status, fetched.headers["allow"]) == (405, "POST")
    with pytest.raises(anthropic.NotFoundError) as caught:
        anthropic_client(server).messages.batches.list()
    assert caught.value.body["error"]["type"] == "not_found_error"


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_a_failure_in_mid_stream_raises_in_each_sdk(serve, caplog):
    model, server = serve(chat_template=PLAIN)
    model.script("Hi", "one two", RuntimeError("secret detail"))
    client = openai_client(server, strict=False)
    for start in (
        lambda: client.chat.completions.create(**ASKED, stream=True),
        lambda: client.completions.create(model="scripted", prompt="Hi", stream=True),
        lambda: client.responses.create(input="Hi", stream=True),
        lambda: anthropic_client(server).messages.create(**ASKED, stream=True),
    ):
        events = start()
        with pytest.raises((openai.APIError, anthropic.APIError), match="server's log"):
            list(events)
    for path in GENERATING:
        call = Call(server, path, body_for(path, max_tokens=50, stream=True))
        assert streamed_text(path, call.events) == "one two"
        assert not any(end in call.text for end in ("[DONE]", "message_stop", "response.completed"))
        whole = Call(server, path, body_for(path, max_tokens=50))
        assert (whole.status, whole.headers["x-should-retry"]) == (500, "false")
        assert "secret" not in call.text + whole.text + caplog.text
    failed = Call(server, RESPONSES, body_for(RESPONSES, max_tokens=50, stream=True)).events[-1]
    assert failed["response"]["status"] == "failed"


@pytest.mark.parametrize(("attempt", "verdict"), [("0", "once"), ("1", "never")])
def test_a_request_that_kills_the_engine_gets_one_more_try(serve, attempt, verdict):
    model, server = serve(context_length=2**20)
    model.script("Fatal", EngineDead("the device is gone"))
    bystander = Call(server, COMPLETIONS, body_for(COMPLETIONS, "Go", 10**6, stream=True))
    assert bystander.status == 200
    headers = {"x-stainless-retry-count": attempt}
    call = Call(server, COMPLETIONS, body_for(COMPLETIONS, "Fatal"), headers)
    assert (call.status, call.headers["tokenwire-retry"]) == (503, verdict)
    assert (call.headers["x-should-retry"] == "false") == (verdict == "never")
    assert bystander.events[-1]["error"]["code"] == "engine_dead"
    assert server.exit_status.result(TIMEOUT) == 1


@pytest.mark.parametrize("path", GENERATING)
def test_no_header_comes_before_the_first_token(serve, path):
    model, server = serve()
    model.runner.pause()
    call = Call(server, path, body_for(path, stream=True))
    assert model.runner.blocked.wait(TIMEOUT)
    assert Call(server, "/health").status == 200  # The event loop has gone round.
    assert not has_response(call)
    model.runner.resume()
    assert streamed_text(path, call.events) == "aaa"


def test_heartbeats_open_a_silent_stream_and_the_sdks_skip_them(serve, monkeypatch):
    monkeypatch.setattr(stream, "HEARTBEAT_SECONDS", 0.02)
    model, server = serve()
    model.runner.pause()
    asked = ASKED | {"max_tokens": 3}
    wire = Call(server, CHAT, body_for(CHAT, stream=True))
    assert wire.status == 200
    chunks = openai_client(server).chat.completions.create(**asked, stream=True)
    events = openai_client(server).responses.create(input="Hi", max_output_tokens=3, stream=True)
    with anthropic_client(server).messages.stream(**asked) as messages:
        model.runner.resume()
        assert messages.get_final_text() == "aaa"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "aaa"
    assert list(events)[-1].response.output_text == "aaa"
    assert "\n: heartbeat\n\n" in wire.text


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("prompt", ["Go", ["Go"] * 9], ids=["one", "list"])
def test_a_disconnect_stops_the_work_in_the_queue_and_in_the_engine(serve, caplog, streams, prompt):
    caplog.set_level("INFO")
    model, server = serve(slots=1, context_length=2**24)
    body = body_for(COMPLETIONS, prompt, 10**7, stream=streams)
    running = Call(server, COMPLETIONS, body)
    server.wait_for_load(running=1)
    queued = Call(server, COMPLETIONS, body)
    server.wait_for_load(running=1, waiting=1)
    queued.close()
    server.wait_for_load(running=1)
    running.close()
    server.wait_for_load(running=0)
    eventually(lambda: caplog.text.count("status=CANCELLED") == 2)
    eventually(lambda: not model.backend.open_jobs)
    assert "ERROR" not in caplog.text


def test_a_slow_reader_holds_up_nobody_and_loses_nothing(serve, sentence_piece, socket_address):
    _, server = serve({"http_listen": (socket_address,)}, tokenizer=sentence_piece, slots=1)
    slow = Call(server, COMPLETIONS, body_for(COMPLETIONS, "Go", 4000, stream=True))
    assert slow.status == 200
    # There is one slot, so this is served only once the engine has finished the other answer.
    assert server.client.complete("Next", max_tokens=3).usage.completion_tokens == 3
    assert streamed_text(COMPLETIONS, slow.events) == " a" * 4000
    assert len(slow.events) < 2000


def test_a_reader_that_stalls_for_good_never_sees_a_clean_end(serve, caplog, socket_address):
    caplog.set_level("INFO")
    settings = {"http_listen": (socket_address,), "stall_seconds": 0.5}
    _, server = serve(settings, context_length=2**24)
    call = Call(server, COMPLETIONS, body_for(COMPLETIONS, "Go", 10**7, stream=True, logprobs=20))
    assert call.status == 200
    eventually(lambda: "reason=READER_STALLED" in caplog.text)
    server.wait_for_load(running=0)
    with pytest.raises(IncompleteRead):
        call.response.read()
    assert "ERROR" not in caplog.text


def test_a_request_that_never_arrives_loses_its_connection(serve):
    _, server = serve({"stall_seconds": 0.2})
    head = b"POST /tokenize HTTP/1.1\r\nhost: a\r\n"
    silent, half = raw(server, b""), raw(server, head)
    bodiless = raw(server, head + b"content-length: 9\r\n\r\n{")
    assert read_to_end(silent) == read_to_end(half) == ""
    assert read_to_end(bodiless).startswith("HTTP/1.1 408 ")


def test_a_body_that_is_too_large_is_refused_before_it_is_parsed(serve):
    _, server = serve()
    head = f"POST {CHAT} HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\n"
    announced = raw(server, f"{head}content-length: {limits.REQUEST_BYTES + 1}\r\n\r\n".encode())
    assert read_to_end(announced).startswith("HTTP/1.1 413 ")
    chunked = Call(server, MESSAGES, iter([b" " * 2**20] * 9), verb="POST")
    assert (chunked.status, chunked.error["type"]) == (413, "request_too_large")
    crowded = Call(server, CHAT, b'{"x": [%b[]]}' % (b"[]," * limits.HTTP_BODY_VALUES))
    assert (crowded.status, crowded.headers["tokenwire-error"]) == (400, "LIMIT_EXCEEDED")
    assert Call(server, CHAT, b"\x1f\x8b", {"content-encoding": "gzip"}).status == 415


def test_an_answer_that_is_too_large_to_hold_says_to_stream(serve, monkeypatch):
    monkeypatch.setattr(limits, "HTTP_RESPONSE_BYTES", 1000)
    _, server = serve(context_length=2**20)
    call = Call(server, COMPLETIONS, body_for(COMPLETIONS, "Go", 10**6))
    assert (call.status, "set stream to true" in call.error["message"]) == (400, True)
    server.wait_for_load(running=0)


def test_a_large_body_is_parsed_away_from_the_event_loop(serve, monkeypatch):
    entered, release, of_body = threading.Event(), threading.Event(), Fields.of_body

    def slowly(payload):
        if len(payload) > 10_000:
            entered.set()
            assert release.wait(TIMEOUT)
        return of_body(payload)

    monkeypatch.setattr(Fields, "of_body", slowly)
    _, server = serve()
    large = Call(server, CHAT, body_for(CHAT, user="x" * 10**6))
    assert entered.wait(TIMEOUT)
    assert Call(server, CHAT, body_for(CHAT)).status == 200
    release.set()
    assert large.status == 200


def test_what_is_not_http_is_refused_and_leaves_no_line_in_the_log(serve, caplog):
    _, server = serve()
    chunked = b"POST %b HTTP/1.1\r\nhost: a\r\ntransfer-encoding: chunked\r\n\r\n"
    for data in (b"\x16\x03\x01\x00\r\n\r\n", chunked % b"/tokenize" + b"no\r\n"):
        assert read_to_end(raw(server, data)).startswith("HTTP/1.1 400 ")
    assert read_to_end(raw(server, chunked % b"/absent" + b"no\r\n")).startswith("HTTP/1.1 40")
    answered = raw(server, chunked % b"/absent")
    assert answered.recv(12) == b"HTTP/1.1 404"
    answered.sendall(b"no\r\n")
    read_to_end(answered)
    raw(server, b"POST /tokenize HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\n{").close()
    assert Call(server, "/health").status == 200
    assert not caplog.text


def test_one_connection_serves_many_requests_even_after_an_offer_to_upgrade(serve):
    _, server = serve()
    connection = connect(server)
    # Java's HttpClient offers this with every request.
    h2c = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AA"}
    statuses, ports = [], set()
    for payload in ('{"prompt": "a"}', "{", '{"prompt": "a", "stream": true}', '{"prompt": "a"}'):
        connection.request("POST", COMPLETIONS, payload, h2c)
        ports.add(connection.sock.getsockname())
        (response := connection.getresponse()).read()
        statuses.append(response.status)
    assert (statuses, len(ports)) == ([200, 400, 200, 200], 1)
