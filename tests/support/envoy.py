"""Real Envoy on the configuration in `deploy/`, moved to loopback."""

import json
import subprocess
import urllib.request
from contextlib import suppress

from tests.support.servers import Endpoint, eventually, free_port
from tokenwire import Client
from tools.programs import envoy_program
from tools.workspace import ROOT


class Envoy(Endpoint):
    def __init__(self, folder, replica_ports, idle_timeout="120s", edits=None):
        port, self._admin = free_port(), free_port()
        config = (ROOT / "deploy/envoy.yaml").read_text()
        sockets = [{"address": "127.0.0.1", "port_value": each} for each in replica_ports]
        endpoints = [{"endpoint": {"address": {"socket_address": each}}} for each in sockets]
        changes = {
            "port_value: 9901": f"port_value: {self._admin}",
            "0.0.0.0, port_value: 50051": f"127.0.0.1, port_value: {port}",
            "idle_timeout: 120s": f"idle_timeout: {idle_timeout}",
            config.partition("- lb_endpoints:")[2]: f" {json.dumps(endpoints)}",
            **(edits or {}),
        }
        for old, new in changes.items():
            assert config.count(old) == 1
            config = config.replace(old, new)
        (folder / "envoy.yaml").write_text(config)
        options = ("--concurrency", "1", "--disable-hot-restart", "--log-level", "error")
        self._process = subprocess.Popen([envoy_program(), "-c", folder / "envoy.yaml", *options])
        self.connect(f"127.0.0.1:{port}")
        self.client.close()
        self.client = Client(self.target)  # By default, the client resumes streams.

    def wait_until_healthy(self, count):
        eventually(lambda: self._healthy() == count)

    def _healthy(self):
        assert self._process.poll() is None
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://127.0.0.1:{self._admin}/clusters?format=json"
        with suppress(OSError), opener.open(url) as response:
            hosts = json.load(response)["cluster_statuses"][0].get("host_statuses", [])
            return sum(not any(v is True for v in host["health_status"].values()) for host in hosts)

    def stop(self):
        self._process.kill()
        self._process.wait()
