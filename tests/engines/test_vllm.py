"""What is particular to vLLM: its limits, and its processes. `make test-vllm` runs these."""

import psutil
import pytest

from tests.support.servers import PATIENCE, eventually, refused


@pytest.fixture(autouse=True)
def _needs_vllm(engines):
    if "vllm" not in engines.names:
        pytest.skip("vLLM has an environment of its own: run `make test-vllm`")


@pytest.fixture
def server(engines, tiny_model):
    with engines.serve("vllm", tiny_model()) as server:
        yield server


def workers(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    assert children
    return children


def engine_core(children):
    [engine] = [child for child in children if "EngineCore" in " ".join(child.cmdline())]
    return engine


def assert_all_end(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(is_gone, processes)))


def test_values_beyond_its_sampler_are_refused_by_name(real_server):
    for name in ("temperature", "presence_penalty"):
        with refused("UNIMPLEMENTED", "UNSUPPORTED", f"sampling.{name}") as caught:
            real_server("vllm").client.complete("Hi", **{name: 2.5})
        assert "vllm backend" in caught.value.message


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_workers_are_spawned_and_none_outlives_the_server(server, ending):
    children = workers(server)
    port = int(server.target.rpartition(":")[2])
    for child in children:
        # A fork would hold a copy of the listening socket.
        assert port not in [socket.laddr.port for socket in child.net_connections("tcp")]
    getattr(server.process, ending)()
    assert server.process.wait(PATIENCE) == (0 if ending == "terminate" else -9)
    assert_all_end(children)


def test_a_dead_engine_is_reported_even_while_idle(server):
    children = workers(server)
    engine_core(children).kill()
    assert server.process.wait(PATIENCE) == 1
    assert "the engine has died" in server.log
    assert_all_end(children)


def test_a_frozen_engine_is_noticed_and_killed(engines, tiny_model):
    with engines.serve("vllm", tiny_model(), "--watchdog-seconds=10") as server:
        children = workers(server)
        engine_core(children).suspend()
        with refused("UNAVAILABLE", "ENGINE_DEAD"):
            list(server.client.generate("Hi"))
        assert server.process.wait(PATIENCE) == 1
        assert "frozen" in server.log
        assert_all_end(children)
