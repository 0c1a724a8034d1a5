"""Replicas on loopback ports, any of which a request brings down."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from tests.support.envoy import Envoy
from tests.support.mock_dns import MockDns
from tests.support.servers import ServerProcess, eventually
from tokenwire_backends import EngineDead
from tools.ports import free_port

# This template passes the question on as it is, so that a scripted model can be told what to
# answer.
BARE = "{{ messages[0].content }}"
# A list of addresses does not count as this machine, so gRPC would send it through `http_proxy`.
NO_PROXY = [("grpc.enable_http_proxy", 0)]


def free_ports(count):
    return [free_port() for _ in range(count)]


def target_of(ports):
    return "ipv4:" + ",".join(f"127.0.0.1:{port}" for port in ports)


def on_port(port, **settings):
    return {"listen": (f"127.0.0.1:{port}",), **settings}


@contextmanager
def routed(route, ports, folder, **envoy_options):
    """Give the target by which a client reaches these replicas, "direct" or through "envoy"."""
    if route == "direct":
        yield target_of(ports)
        return
    with Envoy(folder, ports, **envoy_options) as envoy:
        envoy.wait_until_healthy(len(ports))
        yield envoy.target


class FragileFleet(ExitStack):
    """Replicas that a request makes "die", "freeze" or "crash".

    Each has one of `ports` on 127.0.0.1, and the shared port on a loopback address of its own.
    """

    def __init__(self, fate, scripted, size=4):
        super().__init__()
        self._shared_port, *self.ports = free_ports(size + 1)
        self._hosts = [f"127.0.1.{number + 1}" for number in range(size)]
        self._models, self._processes = [], []
        addresses = [
            (f"127.0.0.1:{port}", f"{host}:{self._shared_port}")
            for port, host in zip(self.ports, self._hosts, strict=True)
        ]
        if fate == "crash":
            with ThreadPoolExecutor() as pool:
                self._processes = list(pool.map(self._start_process, addresses))
            return
        for listen in addresses:
            watchdog = {"watchdog_seconds": 1} if fate == "freeze" else {}
            model, _ = scripted(chat_template=BARE, settings={"listen": listen, **watchdog})
            if fate == "freeze":
                model.runner.pause()
            else:
                model.script("Go", EngineDead("poisoned"))
            self._models.append(model)

    def by_name(self):
        """Return a target whose name stands for all the replicas, as a headless Service's does."""
        return self.enter_context(MockDns(self._hosts)).target(self._shared_port)

    def assert_victims(self, *counts):
        """Assert that the number of replicas brought down is one of these."""
        # A process closes its sockets a moment before it has an exit status.
        eventually(lambda: self._victims() >= min(counts))
        assert self._victims() in counts

    def _victims(self):
        runners = [model.runner for model in self._models]
        reached = sum(bool(runner.batches) or runner.blocked.is_set() for runner in runners)
        return reached + sum(replica.process.poll() is not None for replica in self._processes)

    def _start_process(self, addresses):
        loop = ("tests.support.crashing:generate", "--backend=python", "--loop-text=delta")
        flags = ("--chat-template=chatglm", *(f"--listen={address}" for address in addresses))
        return self.enter_context(ServerProcess(*loop, *flags, listen=None))
