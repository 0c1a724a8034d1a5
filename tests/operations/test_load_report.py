"""Real Envoy shares calls by the load reports of replicas whose answers are slow."""

import sys
from collections import Counter
from unittest import mock

import pytest

from tests.support.envoy import Envoy
from tests.support.fleet import free_ports, on_port
from tests.support.servers import eventually
from tokenwire_server.telemetry import load_report

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="the tests' Envoy is built for Linux"
)


def report_after(answer_seconds, failures=0):
    """Return the report of a replica with one slot, after many answers on a simulated clock."""
    with mock.patch.object(load_report, "time") as clock:
        clock.monotonic.return_value = 0
        meter = load_report.LoadMeter()
        for _ in range(100):
            meter.count(requests=1, errors=failures)
            meter.set_demand(1)
            clock.monotonic.return_value += answer_seconds
            meter.set_demand(0)
        return load_report.TRAILER, meter.report()


def test_shares_follow_speed_and_errors(scripted, tmp_path):
    reports = {
        "fast": report_after(10),
        "slow": report_after(30),
        "failing": report_after(10, failures=1),
    }
    ports = free_ports(len(reports))
    for port, (name, report) in zip(ports, reports.items(), strict=True):
        _, replica = scripted(settings=on_port(port, served_name=name))
        replica.server.telemetry.load_report = mock.Mock(return_value=report)
    with Envoy(tmp_path, ports) as envoy:
        envoy.wait_until_healthy(len(ports))

        def shares():
            return Counter(envoy.client.get_model().model for _ in range(110))

        expected = pytest.approx({"fast": 60, "slow": 20, "failing": 30}, abs=2)
        eventually(lambda: dict(shares()) == expected)
