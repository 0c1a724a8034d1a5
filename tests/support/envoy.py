"""Real Envoy on a configuration that the project ships, moved to loopback."""

import json
import re
import subprocess
import urllib.request
from contextlib import suppress

from tests.support.servers import Endpoint, eventually
from tokenwire import Client
from tools.ports import free_port
from tools.programs import envoy_program
from tools.workspace import ROOT


def _endpoints(ports):
    sockets = [{"address": "127.0.0.1", "port_value": port} for port in ports]
    endpoints = [{"endpoint": {"address": {"socket_address": each}}} for each in sockets]
    return f"- lb_endpoints: {json.dumps(endpoints)}"


class EnvoyProcess(Endpoint):
    def __init__(self, source, folder, port, changes):
        """Run the file `source` with each of `changes`, which must make it listen on `port`."""
        self._admin, config = free_port(), source.read_text()
        changes = {"port_value: 9901": f"port_value: {self._admin}", **changes}
        for old, new in changes.items():
            assert config.count(old) == 1
            config = config.replace(old, new)
        (folder / "envoy.yaml").write_text(config)
        options = ("--concurrency", "1", "--disable-hot-restart", "--log-level", "error")
        self._process = subprocess.Popen([envoy_program(), "-c", folder / "envoy.yaml", *options])
        self.connect(f"127.0.0.1:{port}")
        self.client.close()
        self.client = Client(self.target)  # By default, the client resumes streams.

    def wait_until_healthy(self, count, cluster="tokenwire"):
        def has_count():
            flags = (health.values() for health in self._health(cluster).values())
            return sum(True not in each for each in flags) == count

        try:
            eventually(has_count)
        except AssertionError as error:
            error.add_note(f"Envoy should have {count} healthy of {self._health(cluster)}")
            raise

    def _health(self, cluster):
        """Give each host's flags, by its port."""
        assert self._process.poll() is None
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://127.0.0.1:{self._admin}/clusters?format=json"
        with suppress(OSError), opener.open(url) as response:
            clusters = {each["name"]: each for each in json.load(response)["cluster_statuses"]}
            return {
                host["address"]["socket_address"]["port_value"]: host["health_status"]
                for host in clusters.get(cluster, {}).get("host_statuses", [])
            }
        return {}

    def stop(self):
        self._process.kill()
        self._process.wait()


class Envoy(EnvoyProcess):
    def __init__(self, folder, replica_ports, idle_timeout="120s", edits=None, http_ports=()):
        source, port, self.http_port = ROOT / "deploy/envoy.yaml", free_port(), free_port()
        grpc_replicas, http_replicas = re.findall(
            r"- lb_endpoints:(?:\n {14}.*)+", source.read_text()
        )
        changes = {
            "0.0.0.0, port_value: 50051": f"127.0.0.1, port_value: {port}",
            "0.0.0.0, port_value: 8000": f"127.0.0.1, port_value: {self.http_port}",
            "idle_timeout: 120s": f"idle_timeout: {idle_timeout}",
            grpc_replicas: _endpoints(replica_ports),
            http_replicas: _endpoints(http_ports),
        }
        super().__init__(source, folder, port, changes | (edits or {}))
