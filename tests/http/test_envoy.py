"""The HTTP API of scripted replicas, through real Envoy."""

import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from unittest import mock

import openai
import pytest
import yaml

from tests.operations.test_load_report import report_after
from tests.support.envoy import Envoy
from tests.support.fleet import free_ports
from tests.support.servers import TIMEOUT, eventually
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends import EngineDead
from tokenwire_server.core import limits
from tools.workspace import ROOT

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="the tests' Envoy is built for Linux"
)


class Proxied:
    """Replicas with one slot, each of which serves its number as the model's name."""

    def __init__(self, stack, scripted, folder, count, **settings):
        self._stack, ports = stack, free_ports(count)
        self._connections = stack.enter_context(ExitStack())
        self.models, self.replicas = [], []
        for number, port in enumerate(ports):
            own = {"http_listen": (f"127.0.0.1:{port}",), "served_name": str(number)}
            model, replica = scripted(slots=1, settings=own | settings)
            self.models.append(model)
            self.replicas.append(replica)
        self.envoy = stack.enter_context(Envoy(folder, [], http_ports=ports))
        self.envoy.wait_until_healthy(count, "tokenwire-http")
        # Envoy's workers learn that a replica is healthy a little later than its statistics do.
        eventually(lambda: len({self.served_by() for _ in range(2 * count)}) == count)

    def post(self, **fields):
        connection = HTTPConnection("127.0.0.1", self.envoy.http_port, timeout=TIMEOUT)
        self._connections.enter_context(closing(connection))
        body = json.dumps({"prompt": "Go", "max_tokens": 2, **fields})
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        return connection.getresponse()

    def served_by(self, **fields):
        response = self.post(**fields)
        assert response.status == 200, response.read()
        return json.load(response)["model"]

    def hang_up(self):
        self._connections.close()

    def occupy(self, number):
        self.models[number].runner.pause()
        call = self.replicas[number].stub.Generate(pb.GenerateRequest(prompt="Wait"))
        self._stack.callback(call.cancel)
        self.replicas[number].wait_for_load(running=1)


@pytest.fixture
def proxied(scripted, tmp_path):
    with ExitStack() as stack:
        yield lambda count, **settings: Proxied(stack, scripted, tmp_path, count, **settings)


def test_overflow_moves_until_every_queue_is_full(proxied):
    fleet = proxied(2, max_queue=0)
    fleet.occupy(0)
    assert {fleet.served_by() for _ in range(4)} == {"1"}
    # The replica refuses this before it has read it, and Envoy must still send it whole again.
    large = "x" * (limits.REQUEST_BYTES - 1000)
    assert {fleet.served_by(padding=large) for _ in range(2)} == {"1"}
    fleet.occupy(1)
    refusal = fleet.post()
    assert (refusal.status, refusal.headers["tokenwire-error"]) == (429, "QUEUE_FULL")
    assert refusal.headers["Retry-After"]


def test_a_request_that_kills_an_engine_goes_to_no_other(proxied):
    fleet = proxied(2)
    for model in fleet.models:
        model.script("Die", EngineDead("poisoned"))
    failure = fleet.post(prompt="Die")
    assert (failure.status, failure.headers["tokenwire-retry"]) == (503, "once")
    assert sorted(replica.server.service.alive for replica in fleet.replicas) == [False, True]
    assert len({fleet.served_by() for _ in range(4)}) == 1


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
def test_an_sdk_that_retries_stops_at_the_second_dead_engine(proxied):
    fleet = proxied(3)
    for model in fleet.models:
        model.script("Die", EngineDead("poisoned"))
    url = f"http://127.0.0.1:{fleet.envoy.http_port}/v1"
    direct = openai.DefaultHttpxClient(trust_env=False)
    with (
        openai.OpenAI(base_url=url, api_key="none", max_retries=5, http_client=direct) as sdk,
        pytest.raises(openai.InternalServerError) as failure,
    ):
        sdk.completions.create(model="", prompt="Die")
    assert failure.value.response.headers["tokenwire-retry"] == "never"
    assert sum(replica.server.service.alive for replica in fleet.replicas) == 1


def test_the_queue_of_a_draining_replica_moves(proxied):
    fleet = proxied(2, max_queue=8)
    fleet.occupy(0)
    fleet.occupy(1)
    totals = [replica.server.telemetry.totals for replica in fleet.replicas]
    with ThreadPoolExecutor(6) as pool:
        queued = [pool.submit(fleet.served_by) for _ in range(6)]
        eventually(lambda: sum(each.waiting for each in totals) == 6)
        leaving = int(totals[1].waiting > totals[0].waiting)
        fleet.replicas[leaving].signal()
        fleet.replicas[1 - leaving].wait_for_load(running=1, waiting=6)
        fleet.models[1 - leaving].script("Wait", 2)
        fleet.models[1 - leaving].runner.resume()
        assert {call.result() for call in queued} == {str(1 - leaving)}


def test_an_event_arrives_before_the_next_is_made_and_hanging_up_frees_the_slot(proxied):
    fleet = proxied(1)
    [model], [replica] = fleet.models, fleet.replicas
    model.script("Count", "One")
    model.runner.pause()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(fleet.post, prompt="Count", stream=True, max_tokens=1000)
        model.runner.allow_step()
        stream = call.result()
    first = json.loads(stream.readline().removeprefix(b"data:"))
    assert first["choices"][0]["text"] == "One"
    replica.wait_for_load(running=1)
    stream.close()
    fleet.hang_up()
    replica.wait_for_load(running=0)


def test_shares_follow_the_load_report_in_the_headers(proxied):
    fleet = proxied(2)
    for replica, answer_seconds in zip(fleet.replicas, (10, 30), strict=True):
        replica.server.telemetry.load_report = mock.Mock(return_value=report_after(answer_seconds))
    expected = pytest.approx({"0": 30, "1": 10}, abs=2)
    eventually(lambda: dict(Counter(fleet.served_by() for _ in range(40))) == expected)


def test_no_timeout_can_cut_an_answer():
    """Envoy's defaults are 15 s and 5 minutes, which is too long to wait for."""
    config = yaml.safe_load((ROOT / "deploy/envoy.yaml").read_text())
    _, listener = config["static_resources"]["listeners"]
    manager = listener["filter_chains"][0]["filters"][0]["typed_config"]
    [route] = manager["route_config"]["virtual_hosts"][0]["routes"]
    assert manager["stream_idle_timeout"] == "0s"
    assert route["route"] == {"cluster": "tokenwire-http", "timeout": "0s"}
