"""A tenant that floods the server with costly requests neither locks out nor holds up another."""

import asyncio
import sys
import threading
from types import SimpleNamespace

import grpc
import pytest

from tests.support.reference import user
from tests.support.servers import TIMEOUT, eventually, refused
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_server.constraints import compiled, worker
from tokenwire_server.core import limits, workers
from tokenwire_server.preprocess import hook_threads

BY_HEADER = {"tenant_header": "x-tenant"}
FLOODER, OTHER = [("x-tenant", "flooder")], [("x-tenant", "other")]
CUBIC = (
    "{% for m in messages %}{{ m.content }}"
    "{% for n in messages %}{% for k in messages %}{% endfor %}{{ n.role[:0] }}{% endfor %}"
    "{% endfor %}."
)


def flood(method, requests):
    return [method.future(request, metadata=FLOODER, timeout=TIMEOUT) for request in requests]


def turned_away(calls):
    return sum(call.done() and call.code() is grpc.StatusCode.RESOURCE_EXHAUSTED for call in calls)


def unfinished(calls):
    return sum(not call.done() for call in calls)


def test_large_prompts(scripted, byte_level, monkeypatch):
    monkeypatch.setattr(limits, "BACKLOG_BYTES", 2**20)
    order, release = [], threading.Event()

    class Held:
        vocabulary = byte_level.vocabulary

        def encode(self, text):
            if "start" in text:
                order.append(text[0])
                assert release.wait(TIMEOUT)
            return [300]

    def request(letter):
        return pb.TokenizeRequest(prompt=f"{letter} start" + " word" * 20_000)

    _, server = scripted(Held(), settings=BY_HEADER)
    order.clear()
    calls = flood(server.stub.Tokenize, [request("f")])
    eventually(lambda: order)
    calls += flood(server.stub.Tokenize, [request("f")] * 11)
    eventually(lambda: turned_away(calls) == 2)
    other = server.stub.Tokenize.future(request("o"), metadata=OTHER)
    eventually(lambda: other.done() or server.server.service._workers.large.waiting == 10)
    release.set()
    assert other.result().token_ids
    eventually(lambda: not unfinished(calls))
    assert "o" in order[:4]


def test_slow_templates(scripted, monkeypatch):
    monkeypatch.setattr(workers, "MAX_PAUSED_THREADS", 3)
    _, server = scripted(chat_template=CUBIC, settings=BY_HEADER)
    endless = pb.GenerateRequest(chat={"messages": [{"role": "ROLE_USER"}] * 4096})
    calls = flood(server.stub.Complete, [endless] * 5)
    eventually(lambda: turned_away(calls) == 2)
    # This is slow too, so it shares the slow work's time with the flood.
    answer = server.client.complete(messages=user("") * 130, max_tokens=2, metadata=OTHER)
    assert answer.text == "aa"
    assert sum(call.cancel() for call in calls) == 3


def test_slow_templates_on_large_requests(scripted):
    _, server = scripted(chat_template=CUBIC, settings=BY_HEADER)
    message = {"role": "ROLE_USER", "content": "x" * 20}
    calls = flood(
        server.stub.Complete, [pb.GenerateRequest(chat={"messages": [message] * 4096})] * 6
    )
    eventually(lambda: server.server.service._workers.slow.waiting >= 2)
    text = "word " * 2**14
    for _ in range(3):
        assert server.client.tokenize(messages=user(text), metadata=OTHER).text == text + "."
    assert all(call.cancel() for call in calls)


def test_hopeless_grammars(scripted, monkeypatch):
    monkeypatch.setattr(worker, "_SHARE_OF_CORES", 0)  # One compiles at a time on any machine.
    monkeypatch.setattr(compiled, "CALL_SECONDS", 0.15)
    _, server = scripted(settings=BY_HEADER)
    regexes = [f"(?P<n{number}>(-{{1000}}){{9000}})" for number in range(23)]
    requests = [pb.GenerateRequest(prompt="Go", constraint={"regex": each}) for each in regexes]
    calls = flood(server.stub.Complete, requests[3:])
    eventually(lambda: unfinished(calls) < len(calls))
    before = unfinished(calls)
    for regex in regexes[:3]:
        with refused("INVALID_ARGUMENT", "LIMIT_EXCEEDED"):
            server.client.complete("Go", regex=regex, metadata=OTHER)
    # Each of the three waits for the compilation that is running, and may just miss the next.
    assert before - sum(call.cancel() for call in calls) <= 7


class Blocking:
    state = SimpleNamespace()

    def on_input(self, text, role):
        return self._block_if(text == "block", text)

    def on_output(self, text, last):
        if text == "exit":
            asyncio.get_running_loop().call_soon(sys.exit)
        return self._block_if(text == "block", text)

    def _block_if(self, condition, text):
        if condition:
            self.state.blocked.append(text)
            assert self.state.release.wait(TIMEOUT)
        return text


@pytest.fixture
def hooked(scripted, monkeypatch):
    monkeypatch.setattr(hook_threads, "MAX_SPARE_LOOPS", 2)
    state = Blocking.state = SimpleNamespace(blocked=[], release=threading.Event())
    settings = BY_HEADER | {"extension": (f"{__name__}:Blocking",)}
    yield *scripted(slots=16, settings=settings), state
    state.release.set()


def test_input_hooks_that_block_even_after_their_callers_leave(hooked):
    _, server, state = hooked
    blocking, calls = pb.GenerateRequest(prompt="block"), []
    while len(calls) < hook_threads.MAX_INPUT_THREADS:
        calls.extend(flood(server.stub.Complete, [blocking] * 32))
        eventually(lambda: len(state.blocked) == len(calls))
    for _ in ("while they wait", "after they have left"):
        with refused("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
            server.client.complete("block", metadata=FLOODER)
        assert server.client.complete("Hi", max_tokens=2, metadata=OTHER).text == "aa"
        for call in calls:
            call.cancel()


def test_output_hooks_that_block(hooked):
    model, server, state = hooked
    model.script("Say", "block", 2)
    request = pb.GenerateRequest(prompt="Say", stopping={"max_tokens": 1})
    calls = flood(server.stub.Complete, [request] * 8)
    eventually(lambda: len(state.blocked) == 3)  # That is the shared loop and two spare ones.
    assert server.client.complete("Hi", max_tokens=5, metadata=OTHER).text == "aaaaa"
    assert len(state.blocked) == 3
    state.release.set()
    assert [call.result().choices[0].text for call in calls] == ["block"] * 8


def test_output_hooks_outlive_a_task_that_exits(hooked):
    model, server, _ = hooked
    model.script("Say", "exit", 2)
    assert server.client.complete("Say", max_tokens=1, metadata=FLOODER).text == "exit"
    assert server.client.complete("Hi", max_tokens=2, metadata=OTHER, timeout=TIMEOUT).text == "aa"
