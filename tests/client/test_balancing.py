"""A new call finds the replica that can serve it, and adds little to an overload."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.fleet import NO_PROXY, free_ports, on_port, target_of
from tests.support.mock_dns import MockDns
from tests.support.scripted import ScriptedModel
from tests.support.servers import ServerThread, eventually, refused, text_of
from tokenwire import Client, _channel, _retries
from tokenwire.v1 import generation_pb2 as pb
from tools.ports import free_port

# gRPC's own retries give up on a request above 256 KiB.
LARGE = {"tokens": [300] * 150_000, "truncation": "keep_end"}


@pytest.fixture
def full(scripted):
    """Give a function that starts a replica with no room, and returns one that empties it."""
    with ExitStack() as stack:

        def start(port):
            model, server = scripted(slots=1, settings=on_port(port, max_queue=0))
            model.runner.pause()
            occupant = server.stub.Generate(pb.GenerateRequest(prompt="Stay"))
            stack.callback(occupant.cancel)
            server.wait_for_load(running=1)
            return lambda: (occupant.cancel(), model.runner.resume())

        yield start


@pytest.fixture
def loading(byte_level):
    with ExitStack() as stack:

        def start(port):
            model = ScriptedModel(byte_level)
            model.may_load.clear()
            server = stack.enter_context(ServerThread(model.backend, wait=False, **on_port(port)))
            stack.callback(model.may_load.set)
            eventually(lambda: server.is_ready() is False)

        yield start


@pytest.mark.parametrize("prompt", [{"prompt": "Go"}, LARGE], ids=["small", "large"])
def test_calls_pass_a_full_and_a_loading_replica(scripted, full, loading, pauses, prompt):
    ports = free_ports(3)
    full(ports[0])
    loading(ports[1])
    scripted(context_length=64, settings=on_port(ports[2]))
    with Client(target_of(ports), resume_attempts=0, options=NO_PROXY) as client:

        def both_kinds_of_call_were_refused_twice():
            pauses.clear()
            assert client.complete(**prompt, max_tokens=1).text == "a"
            assert text_of(client.generate(**prompt, max_tokens=1)) == "a"
            return len(pauses) == 4

        eventually(both_kinds_of_call_were_refused_twice)
    assert min(pauses) > 0


def test_the_pauses_grow_and_end_but_health_answers_at_once(loading, pauses):
    loading(port := free_port())
    with Client(target_of([port]), options=NO_PROXY) as client:
        assert (client.health(), client.health("liveness"), pauses) == (False, True, [])
        with refused("UNAVAILABLE", "LOADING"):
            client.complete("Go")
    assert len(set(pauses)) == 20
    assert pauses[:4] == sorted(pauses[:4])
    assert 4 < sum(pauses) < 7


def test_a_lone_local_server_that_is_full_or_absent_fails_fast(full, pauses):
    ports = free_ports(2)
    full(ports[0])
    with Client(f"127.0.0.1:{ports[0]}") as client, refused("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
        client.complete("Go")
    with Client(f"127.0.0.1:{ports[1]}", wait_for_room=True) as client, refused("UNAVAILABLE", ""):
        next(client.generate("Go"))
    assert pauses == []


def test_a_caller_may_wait_for_room_within_its_timeout(full, pauses, monkeypatch):
    make_room = full(port := free_port())
    with Client(f"127.0.0.1:{port}", wait_for_room=True) as client, ThreadPoolExecutor(1) as pool:
        with monkeypatch.context() as patch, refused("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
            patch.setattr(_retries, "LONG_PAUSES", (1000, 1000))
            client.complete("Go", timeout=500)
        answer = pool.submit(client.complete, "Go", max_tokens=1)
        eventually(lambda: len(pauses) > 30 or answer.done())
        make_room()
        assert answer.result().text == "a"


def test_retries_do_not_multiply_an_overload_and_come_back_after_it(full, pauses):
    full(port := free_port())
    with Client(target_of([port]), options=NO_PROXY) as client:
        for _ in range(50):
            with refused("RESOURCE_EXHAUSTED", "QUEUE_FULL") as caught:
                client.complete("Go")
        assert len(pauses) == 100
        assert min(pauses) >= int(caught.value.metadata["retry_ms"]) / 1000
        for _ in range(25):
            client.get_model()
        with refused("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
            client.complete("Go")
    assert len(pauses) == 102


def test_a_name_that_resolves_late_is_looked_up_again(scripted, pauses, monkeypatch):
    monkeypatch.setattr(_channel, "LOOKUP_SECONDS", 0)
    scripted(settings=on_port(port := free_port()))
    # Left to itself, gRPC would take three minutes to make this many lookups.
    with MockDns(failures=10) as dns, Client(dns.target(port), options=NO_PROXY) as client:
        with refused("UNAVAILABLE", ""):
            client.health()
        assert client.complete("Go", max_tokens=1).text == "a"
    assert dns.failures == 0
