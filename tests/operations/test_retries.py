"""Every layer that retries, with the settings that users get, against real replicas."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.envoy import Envoy
from tests.support.fleet import NO_PROXY, FragileFleet, free_ports, on_port, routed, target_of
from tests.support.pauses import record_pauses
from tests.support.servers import eventually, refused, text_of
from tokenwire import Client
from tokenwire.v1 import generation_pb2 as pb
from tokenwire.v1.generation_pb2_grpc import GenerationServiceStub
from tokenwire_backends import EngineDead

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="the tests' Envoy is built for Linux"
)

GO = pb.GenerateRequest(prompt="Go", stopping={"max_tokens": 2})
CALLS = {
    "generate": lambda client: list(client.generate("Go")),
    "complete": lambda client: client.complete("Go"),
}


def verdict_of(call):
    with pytest.raises(grpc.RpcError):
        list(call)
    trailers = dict(call.trailing_metadata())
    return trailers["tokenwire-error"], trailers.get("tokenwire-retry")


def test_only_the_request_that_an_engine_held_at_its_death_is_suspect(scripted):
    model, server = scripted(slots=1, settings={"max_queue": 1})
    invalid = pb.GenerateRequest(prompt="Go", sampling={"top_p": 2})
    assert verdict_of(server.stub.Generate(invalid)) == ("INVALID_FIELD", None)
    model.script("Go", EngineDead("poisoned"))
    model.runner.pause()
    running = server.stub.Generate(GO)
    server.wait_for_load(running=1)
    queued = server.stub.Generate(GO)
    server.wait_for_load(running=1, waiting=1)
    assert verdict_of(server.stub.Generate(GO)) == ("QUEUE_FULL", "safe")
    model.runner.resume()
    assert verdict_of(running) == ("ENGINE_DEAD", "once")
    assert verdict_of(queued) == ("ENGINE_DEAD", "safe")


def test_a_death_in_the_middle_of_a_retried_call_is_final(scripted):
    model, server = scripted()
    model.script("Go", "One", EngineDead("poisoned"))
    model.runner.pause()
    call = server.stub.Generate(GO, metadata=[("x-envoy-attempt-count", "2")])
    model.runner.allow_step()
    assert next(call).text == "One"
    model.runner.resume()
    assert verdict_of(call) == ("ENGINE_DEAD", "never")


@pytest.mark.parametrize(
    ("fate", "route", "method"),
    [
        *(("die", route, method) for route in ("direct", "envoy") for method in CALLS),
        ("freeze", "direct", "complete"),
        ("freeze", "envoy", "generate"),
    ],
)
def test_a_request_stops_at_most_two_engines(scripted, tmp_path, fate, route, method):
    with FragileFleet(fate, scripted) as fleet, routed(route, fleet.ports, tmp_path) as target:
        with Client(target, options=NO_PROXY) as client, refused("UNAVAILABLE", "ENGINE_DEAD"):
            CALLS[method](client)
        fleet.assert_victims(2)


def test_a_request_crashes_at_most_two_processes(scripted, tmp_path):
    """The routes share a fleet, since a process is slow to start. The last finds four alive."""
    with FragileFleet("crash", scripted, size=6) as fleet:
        for route, method, victims in [("envoy", "complete", 2), ("direct", "generate", 4)]:
            with (
                routed(route, fleet.ports, tmp_path) as target,
                Client(target, options=NO_PROXY) as client,
                refused("UNAVAILABLE", ""),
            ):
                CALLS[method](client)
            fleet.assert_victims(victims)


def test_the_server_stops_an_eager_policy_of_grpc_at_the_second_death(scripted):
    policy = {
        "maxAttempts": 5,
        "initialBackoff": "0.01s",
        "maxBackoff": "0.01s",
        "backoffMultiplier": 1,
        "retryableStatusCodes": ["UNAVAILABLE", "CANCELLED"],
    }
    config = {
        "loadBalancingConfig": [{"round_robin": {}}],
        "methodConfig": [{"name": [{}], "retryPolicy": policy}],
    }
    options = [*NO_PROXY, ("grpc.service_config", json.dumps(config))]
    with (
        FragileFleet("die", scripted) as fleet,
        grpc.insecure_channel(target_of(fleet.ports), options) as channel,
    ):
        assert verdict_of(GenerationServiceStub(channel).Generate(GO)) == ("ENGINE_DEAD", "never")
        fleet.assert_victims(2)


def test_the_server_stops_an_eager_proxy_that_counts_its_attempts(scripted, tmp_path):
    eager = {
        "retry_on: ": "retry_on: unavailable,",
        "retry_policy: &": f"include_request_attempt_count: true\n{'':22}retry_policy: &",
    }
    with (
        FragileFleet("die", scripted) as fleet,
        routed("envoy", fleet.ports, tmp_path, edits=eager) as target,
    ):
        with Client(target) as client, refused("UNAVAILABLE", "ENGINE_DEAD"):
            client.complete("Go")
        fleet.assert_victims(2)


def test_envoy_moves_the_whole_queue_of_a_draining_replica(scripted, tmp_path):
    ports, waiting = free_ports(2), 40
    model, leaving = scripted(slots=1, settings=on_port(ports[0], max_queue=waiting))
    model.runner.pause()
    with Envoy(tmp_path, ports) as envoy:
        envoy.wait_until_healthy(1)
        running = leaving.stub.Generate(GO)
        leaving.wait_for_load(running=1)
        queued = [envoy.stub.Complete.future(GO) for _ in range(waiting)]
        leaving.wait_for_load(running=1, waiting=waiting)
        scripted(settings=on_port(ports[1], max_queue=waiting, served_name="other"))
        eventually(lambda: envoy.client.get_model().model == "other")
        leaving.signal()
        assert [call.result().choices[0].text for call in queued] == ["aa"] * waiting
    running.cancel()


@pytest.mark.parametrize("route", ["direct", "envoy"])
def test_a_stream_outlives_the_restart_of_its_only_replica(scripted, tmp_path, route, monkeypatch):
    pauses, [port] = record_pauses(monkeypatch), free_ports(1)
    model, first = scripted(settings=on_port(port))
    model.script("Go", "One", EngineDead("poisoned"))
    with (
        routed(route, [port], tmp_path) as target,
        Client(target, resume_attempts=10_000, options=NO_PROXY) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        model.runner.pause()
        stream = client.generate("Go", max_tokens=3)
        head = pool.submit(next, stream)
        model.runner.allow_step()
        assert head.result().text == "One"
        model.runner.resume()
        assert first.exit_status.result() == 1
        rest = pool.submit(text_of, stream)
        eventually(lambda: len(pauses) > 3 or rest.done())
        scripted(settings=on_port(port))
        assert rest.result() == "aa"
