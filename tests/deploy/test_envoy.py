"""Two real replicas behind real Envoy, overloaded, restarted, killed and replaced."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.envoy import Envoy
from tests.support.servers import (
    TIMEOUT,
    ServerProcess,
    eventually,
    refused,
    text_of,
    tokens_of,
)
from tokenwire import Client
from tokenwire.v1 import generation_pb2 as pb
from tools.artifacts import gguf_model
from tools.ports import free_port

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="the tests' Envoy is built for Linux"
)

STORY = "Once upon a time"
ENDLESS = pb.GenerateRequest(prompt=STORY, stopping={"suppress_eos": True})


class Mesh:
    def __init__(self, stack, folder, flags, **envoy):
        self._stack, self._flags, self._ports = stack, flags, [free_port(), free_port()]
        self.envoy = stack.enter_context(Envoy(folder, self._ports, **envoy))
        self.client, self.replicas, self.logs = self.envoy.client, [None, None], []
        for index in range(2):
            self.start(index)

    def start(self, index, model=None):
        flags = (*self._flags, "--threads=1", "--metrics-listen=127.0.0.1:0")
        replica = ServerProcess(
            model or gguf_model("f32"), *flags, listen=f"127.0.0.1:{self._ports[index]}"
        )
        self.replicas[index] = self._stack.enter_context(replica)
        self.logs.append(lambda: replica.log)
        self.envoy.wait_until_healthy(sum(map(bool, self.replicas)))

    def end(self, index, how):
        """End a replica once it is in the middle of an answer, and return its exit status."""
        replica, self.replicas[index] = self.replicas[index], None
        # Envoy's workers learn that a replica is healthy a little later than its statistics do.
        for each in (*filter(None, self.replicas), replica):
            eventually(lambda each=each: each.metrics()("tokenwire_kv_cache_usage_ratio"))
        getattr(replica.process, how)()
        return replica.process.wait(TIMEOUT)

    def count(self, gauge):
        return [replica.metrics()(f"tokenwire_requests_{gauge}") for replica in self.replicas]

    def resumed_streams(self):
        return sum(log().count("resumed=True") for log in self.logs)


@pytest.fixture
def mesh(tmp_path):
    with ExitStack() as stack:
        yield lambda *flags, **envoy: Mesh(stack, tmp_path, flags, **envoy)


@contextmanager
def under_load(call, callers=4):
    """Give the list of what the calls returned. A call that raises fails the test."""
    results, done = [], threading.Event()

    def keep_calling(caller):
        while not done.is_set():
            results.append(call(caller))

    with ThreadPoolExecutor(callers) as pool:
        loops = [pool.submit(keep_calling, caller) for caller in range(callers)]
        for loop in loops:
            loop.add_done_callback(lambda _: done.set())
        try:
            yield results
        finally:
            done.set()
    for loop in loops:
        loop.result()


def test_overflow_moves_and_long_and_silent_streams_survive(mesh):
    mesh = mesh("--max-concurrent=1", "--max-queue=1", idle_timeout="8s")
    full, other = mesh.replicas
    fillers = [full.stub.Generate(ENDLESS) for _ in range(2)]
    eventually(lambda: mesh.count("waiting") == [1, 0])
    for _ in range(8):
        assert mesh.client.complete(STORY, max_tokens=1).finish_reason
    assert full.metrics()("tokenwire_requests_total", reason="QUEUE_FULL") > 0
    assert other.metrics()("tokenwire_requests_total", status="OK") == 8

    long = mesh.envoy.stub.Generate(ENDLESS)
    next(long)
    queued = mesh.envoy.stub.Generate(ENDLESS)
    eventually(lambda: mesh.count("waiting") == [1, 1])
    with refused("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
        mesh.client.complete(STORY)
    # Four heartbeats take 20 s: past the idle timeout, and past Envoy's default of 15 s.
    assert [beat.progress.queue_position for beat in itertools.islice(queued, 4)] == [1] * 4
    assert mesh.count("running") == [1, 1]
    for call in (*fillers, long):
        call.cancel()
    assert next(chunk for chunk in queued if chunk.token_ids)
    queued.cancel()


def test_a_rolling_restart_and_a_kill_lose_and_repeat_no_token(mesh, reference):
    mesh = mesh("--drain-seconds=0")

    def stream(caller):
        sampled = {"temperature": 1, "seed": caller, "frequency_penalty": 0.5}
        options = {
            "max_tokens": 64,
            "min_tokens": 64,
            **(sampled if caller else {"temperature": 0}),
        }
        return caller, list(mesh.client.generate(STORY, **options))

    with ThreadPoolExecutor(4) as pool:
        unbroken = {caller: tokens_of(chunks) for caller, chunks in pool.map(stream, range(4))}
    reference.assert_greedy(STORY, unbroken[0], 64, min_new_tokens=64)

    with under_load(stream) as results:
        for index, how, status in [(0, "terminate", 0), (1, "terminate", 0), (0, "kill", -9)]:
            assert mesh.end(index, how) == status
            mesh.start(index)
    for caller, chunks in results:
        assert tokens_of(chunks) == unbroken[caller]
        assert text_of(chunks) == reference.text(unbroken[caller])
        assert chunks[-1].usage.completion_tokens == 64
    assert mesh.resumed_streams() >= 2


def test_a_rollout_to_another_model_drops_no_call(mesh):
    mesh = mesh("--drain-delay=1", f"--drain-seconds={TIMEOUT}", "--max-concurrent=2")
    new_model = gguf_model("q8_0")

    def stream(_):
        chunks = list(mesh.client.generate(STORY, min_tokens=24, max_tokens=24))
        assert len(tokens_of(chunks)) == 24
        return [chunk.start.fingerprint for chunk in chunks if chunk.HasField("start")][-1]

    with under_load(stream, callers=6) as fingerprints:
        for index in range(2):
            assert mesh.end(index, "terminate") == 0
            mesh.start(index, new_model)
    assert len(set(fingerprints)) == 2
    assert mesh.resumed_streams() == 0


def test_a_callers_token_reaches_the_replicas_and_health_checks_need_none(mesh, tmp_path):
    (tokens := tmp_path / "tokens").write_text("alpha\n")
    envoy = mesh("--token-file", tokens).envoy
    with Client(envoy.target, token="alpha") as client:
        assert client.complete(STORY, min_tokens=2, max_tokens=2).usage.completion_tokens == 2
    with refused("UNAUTHENTICATED", "BAD_TOKEN"):
        envoy.client.complete(STORY, max_tokens=2)
