"""Nothing before admission caps a replica with as many slots as vLLM has on a large GPU."""

import resource
import sys
import threading

import psutil
import pytest

from tests.support.envoy import Envoy
from tests.support.servers import TOKENWIRE, ServerProcess, eventually
from tokenwire.v1 import generation_pb2 as pb
from tools.ports import free_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Envoy and rlimit need Linux")

SLOTS, WAITING = 1024, 256


@pytest.fixture
def replica(scripted):
    """Give a server whose engine is paused, so that no call ends, and its port."""
    port = free_port()
    settings = {"listen": [f"127.0.0.1:{port}"]}
    model, server = scripted(slots=SLOTS, batch_tokens=SLOTS, context_length=16, settings=settings)
    model.runner.pause()
    return server, port


def burst(endpoint):
    request = pb.GenerateRequest(tokens={"ids": [300]}, stopping={"max_tokens": 1})
    return [endpoint.stub.Complete.future(request) for _ in range(SLOTS + WAITING)]


def assert_all_are_admitted(server, calls):
    totals, ended = server.server.telemetry.totals, []
    for call in calls:
        call.add_done_callback(ended.append)
    eventually(lambda: totals.waiting == WAITING or ended)
    assert (totals.running, totals.waiting, ended) == (SLOTS, WAITING, [])


def test_grpc_holds_a_burst_that_arrives_while_the_event_loop_is_busy(replica):
    server, _ = replica
    release = threading.Event()
    server.loop.call_soon_threadsafe(release.wait)
    try:
        calls = burst(server)
    finally:
        release.set()
    assert_all_are_admitted(server, calls)


def test_one_connection_to_envoy_can_fill_every_slot_and_queue_more(replica, tmp_path):
    server, port = replica
    with Envoy(tmp_path, [port, free_port()]) as envoy:
        envoy.wait_until_healthy(1)
        assert_all_are_admitted(server, burst(envoy))


def test_a_low_soft_limit_on_open_files_does_not_cap_the_connections(gguf):
    command = ("sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh", *TOKENWIRE)
    with ServerProcess(gguf, "--threads=1", command=command) as server:
        soft, hard = psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE)
    assert soft >= min(5 * SLOTS, hard)
