"""Health, the drain and the watchdog, with the engine stepped by hand."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.scripted import ScriptedModel
from tests.support.servers import (
    TIMEOUT,
    ServerThread,
    eventually,
    refused,
    run_command,
    text_of,
)
from tokenwire import Client
from tokenwire.v1 import generation_pb2 as pb
from tools.ports import free_port


def start(server):
    return server.stub.Generate(pb.GenerateRequest(prompt="Go", stopping={"max_tokens": 3}))


def watch(server, service=""):
    call = health_pb2_grpc.HealthStub(server.channel).Watch(
        health_pb2.HealthCheckRequest(service=service)
    )
    return (health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status) for reply in call)


def reason_of(call):
    with pytest.raises(grpc.RpcError):
        list(call)
    assert call.code() is grpc.StatusCode.UNAVAILABLE
    return dict(call.trailing_metadata())["tokenwire-error"]


def test_a_slow_load_fails_readiness_but_not_liveness(byte_level):
    model = ScriptedModel(byte_level)
    model.may_load.clear()
    with ServerThread(model.backend, wait=False) as server:

        def probe(*arguments):
            result = run_command("health", "--target", server.target, *arguments)
            return result.returncode, result.stdout.strip() or result.stderr

        assert probe("--service", "liveness") == (0, "SERVING")
        assert probe() == (1, "NOT_SERVING")
        assert "liveness" in probe("--service", "alive")[1]
        statuses = watch(server, "tokenwire.v1.GenerationService")
        assert next(statuses) == "NOT_SERVING"
        assert next(watch(server, "alive")) == "SERVICE_UNKNOWN"
        model.may_load.set()
        assert next(statuses) == "SERVING"
        assert probe() == (0, "SERVING")


def test_a_drain_refuses_new_and_queued_calls_and_finishes_running_ones(scripted):
    model, server = scripted(slots=1, settings={"drain_seconds": TIMEOUT * 2})
    statuses = watch(server)
    assert next(statuses) == "SERVING"
    model.runner.pause()
    running = start(server)
    server.wait_for_load(running=1)
    queued = start(server)
    server.wait_for_load(running=1, waiting=1)
    server.signal()
    assert next(statuses) == "NOT_SERVING"
    assert reason_of(queued) == reason_of(start(server)) == "SHUTTING_DOWN"
    model.runner.resume()
    assert text_of(running) == "aaa"
    assert server.exit_status.result(TIMEOUT) == 0
    assert list(statuses) == []


def test_calls_are_still_accepted_during_the_delay(scripted):
    _, server = scripted(settings={"drain_delay": TIMEOUT})
    server.signal()
    eventually(lambda: not server.client.health())
    assert text_of(start(server)) == "aaa"
    assert not server.exit_status.done()


def test_what_outlasts_the_drain_fails_as_retryable(scripted):
    _, server = scripted(context_length=2**22, settings={"drain_seconds": 0.2})
    stream = server.client.generate("Go")
    next(stream)
    server.signal()
    with refused("UNAVAILABLE", "SHUTTING_DOWN"):
        list(stream)
    assert server.exit_status.result(TIMEOUT) == 0


@pytest.mark.parametrize("caller", ["waits", "has gone"])
def test_a_frozen_engine_fails_health_open_streams_and_the_process(scripted, caplog, caller):
    model, server = scripted(settings={"watchdog_seconds": 1})
    ready, alive = watch(server), watch(server, "liveness")
    assert next(ready) == next(alive) == "SERVING"
    model.runner.pause()
    call = start(server)
    assert model.runner.blocked.wait(TIMEOUT)
    if caller == "waits":
        assert reason_of(call) == "ENGINE_DEAD"
    else:
        call.cancel()
    assert list(ready) == list(alive) == ["NOT_SERVING"]
    assert server.exit_status.result(TIMEOUT) == 1
    assert "raise --watchdog-seconds" in caplog.text


def test_a_client_of_two_replicas_loses_no_call_when_one_drains(scripted):
    ports = [free_port(), free_port()]
    addresses = [f"127.0.0.1:{port}" for port in ports]
    (model, leaving), _ = (scripted(settings={"listen": (address,)}) for address in addresses)
    model.runner.pause()
    running = start(leaving)
    leaving.wait_for_load(running=1)
    leaving.signal()
    eventually(lambda: not leaving.client.health())
    with Client(f"ipv4:{','.join(addresses)}", options=[("grpc.enable_http_proxy", 0)]) as client:

        def ask(number):
            if number % 2:
                return client.complete("Go", max_tokens=1).text
            return text_of(client.generate("Go", max_tokens=1))

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(ask, range(100))) == ["a"] * 100
    running.cancel()


def test_a_malformed_health_request_is_refused_in_silence(scripted, caplog):
    _, server = scripted()
    with pytest.raises(grpc.RpcError) as caught:
        server.channel.unary_unary("/grpc.health.v1.Health/Check")(b"\xff")
    assert (caught.value.code(), caplog.text) == (grpc.StatusCode.INVALID_ARGUMENT, "")


def test_an_old_connection_takes_no_new_call_but_keeps_its_stream(scripted):
    model, server = scripted(settings={"connection_seconds": 1})
    model.runner.pause()
    stream = start(server)
    server.wait_for_load(running=1)
    states = []
    server.channel.subscribe(states.append)
    eventually(lambda: grpc.ChannelConnectivity.IDLE in states)
    server.channel.unsubscribe(states.append)
    model.runner.resume()
    assert text_of(stream) == text_of(start(server)) == "aaa"
