"""The Compose file as Compose reads it, against the files and the server that it names."""

import json
import re
from pathlib import Path

import pytest

from tests.deploy.replicas import replica, seconds_to_stop
from tests.support.servers import refused, run_command
from tools.programs import promtool_program
from tools.workspace import ROOT

DEPLOY = ROOT / "deploy"


@pytest.fixture(scope="module")
def services(program):
    arguments = ("--file", DEPLOY / "compose.yaml", "config", "--format=json")
    result = run_command(*arguments, command=[program("docker-compose")])
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def test_envoy_and_prometheus_name_each_replica(services):
    replicas = {name: service for name, service in services.items() if "build" in service}
    assert len(replicas) == 2
    envoy, prometheus = (
        Path(services[name]["volumes"][0]["source"]).read_text() for name in ("envoy", "prometheus")
    )
    for name, service in replicas.items():
        assert Path(service["build"]["context"]) == ROOT
        assert f"address: {name}, port_value: 50051" in envoy
        port = service["environment"]["TOKENWIRE_HTTP_LISTEN"].removeprefix("0.0.0.0:")
        assert f"address: {name}, port_value: {port}" in envoy
        port = service["environment"]["TOKENWIRE_METRICS_LISTEN"].removeprefix("0.0.0.0:")
        assert f"{name}:{port}" in prometheus


def test_only_this_machine_can_reach_its_ports(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 3


def test_a_replica_runs_on_its_variables_and_has_time_to_drain(services):
    variables = services["replica-1"]["environment"]
    grace = re.fullmatch(r"(\d+)s", services["replica-1"]["stop_grace_period"])
    assert int(grace[1]) >= seconds_to_stop(variables)
    with replica(variables) as server:
        assert server.client.get_model().limits.max_queue == int(variables["TOKENWIRE_MAX_QUEUE"])
        with refused("UNAUTHENTICATED", "BAD_TOKEN"):
            server.stranger.get_model()


def test_each_replica_mounts_the_folder_of_the_tokens_which_git_ignores(services):
    for service in (services["replica-1"], services["replica-2"]):
        file = Path(service["environment"]["TOKENWIRE_TOKEN_FILE"])
        [mount] = (each for each in service["volumes"] if each["target"] == str(file.parent))
        assert (Path(mount["source"]), mount["read_only"]) == (ROOT / "secrets", True)
    assert "/secrets/" in (ROOT / ".gitignore").read_text().split()


def test_promtool_accepts_the_configuration():
    promtool = promtool_program() or pytest.skip("promtool is not on the PATH")
    result = run_command("check", "config", DEPLOY / "prometheus.yaml", command=[promtool])
    assert result.returncode == 0, result.stderr
