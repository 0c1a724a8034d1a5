"""The manifests on a real control plane, and their pods' settings on a real server."""

import re
import shutil
from contextlib import ExitStack
from functools import cache

import pytest

from tests.deploy.cluster import ControlPlane
from tests.deploy.replicas import replica, seconds_to_stop
from tests.support.servers import eventually, run_command
from tools.workspace import ROOT

VARIANTS = sorted(folder.name for folder in (ROOT / "deploy/kubernetes").iterdir())


@pytest.fixture(scope="module")
def cluster(program, tmp_path_factory):
    with ExitStack() as stack:
        yield ControlPlane(stack, tmp_path_factory.mktemp("cluster"), program)


@pytest.fixture(scope="module")
def pod_of(cluster):
    """Give a function that applies a variant in a namespace of its name.

    The function returns a pod that the controllers then made.
    """

    @cache
    def apply(name):
        cluster.kubectl("create", "namespace", name)
        policy = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        assert not cluster.kubectl("label", "namespace", name, *policy).returncode
        folder = ROOT / "deploy/kubernetes" / name
        result = cluster.kubectl("apply", "-n", name, "--validate=strict", "-k", folder)
        assert (result.returncode, result.stderr) == (0, "")
        return cluster.wait_for(lambda: cluster.get(name, "pods"))[0]

    return apply


def server_in(pod):
    containers = (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"])
    [server] = (container for container in containers if container["name"] == "tokenwire")
    return server, {variable["name"]: variable["value"] for variable in server["env"]}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_restricted_namespace_admits_it_and_its_grace_outlasts_the_drain(pod_of, variant):
    server, variables = server_in(pod := pod_of(variant))
    assert server["securityContext"]["readOnlyRootFilesystem"]
    assert {"/cache", "/tmp"} <= {mount["mountPath"] for mount in server["volumeMounts"]}
    assert pod["spec"]["terminationGracePeriodSeconds"] >= seconds_to_stop(variables)


def test_the_service_the_budget_and_the_autoscaler_find_the_pods(cluster, pod_of):
    pod = pod_of("service")
    [service] = cluster.get("service", "services")
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    ports = {port["name"]: port["containerPort"] for port in server_in(pod)[0]["ports"]}
    assert ports[service["spec"]["ports"][0]["targetPort"]] == 50051
    # The Deployment names no number, so it is the autoscaler that has asked for two.
    cluster.wait_for(lambda: cluster.get("service", "pdb")[0]["status"]["expectedPods"] == 2)


def test_the_probes_and_the_autoscaler_name_what_a_server_offers(cluster, pod_of):
    container, variables = server_in(pod_of("service"))
    [autoscaler] = cluster.get("service", "hpa")
    with replica(variables) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.client.health(container[probe]["grpc"]["service"])
        stream = server.client.generate("Once", suppress_eos=True)
        next(stream)
        eventually(lambda: server.metrics()("tokenwire_kv_cache_usage_ratio"))
        scrape, slots = server.metrics(), server.client.get_model().limits.max_concurrent
        stream.close()
    metrics = [metric["pods"] for metric in autoscaler["spec"]["metrics"]]
    demand, cache_use = (scrape(metric["metric"]["name"]) for metric in metrics)
    assert demand == 1 / slots
    assert 0 < cache_use < 1
    # Each target is a share, in thousandths, so that none assumes a number of slots.
    assert all(re.fullmatch(r"\d{3}m", metric["target"]["averageValue"]) for metric in metrics)


def test_the_gpu_overlay_keeps_the_rest_of_the_service(pod_of):
    (gpu, variables), (cpu, base) = server_in(pod_of("gpu")), server_in(pod_of("service"))
    assert (gpu["image"], gpu["resources"]["limits"]["nvidia.com/gpu"]) == ("tokenwire:vllm", "1")
    assert {name for name in base if variables[name] != base[name]} == {"TOKENWIRE_MODEL"}
    assert gpu["readinessProbe"] == cpu["readinessProbe"]


def test_each_folder_takes_its_own_image_name(program, tmp_path):
    copy = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "kubernetes")
    for file in copy.glob("*/kustomization.yaml"):
        file.write_text(file.read_text().replace("newName: ", f"newName: {file.parent.name}/"))
    for variant in VARIANTS:
        kubectl = program("kubernetes-client", "kubectl")
        rendered = run_command("kustomize", copy / variant, command=[kubectl]).stdout
        assert set(re.findall(r"image: (\S+):", rendered)) == {f"{variant}/tokenwire"}


def test_the_sidecars_probes_pass_on_its_socket(pod_of, tmp_path_factory):
    container, variables = server_in(pod := pod_of("sidecar"))
    [app] = pod["spec"]["containers"]
    assert container["restartPolicy"] == "Always"
    assert {"name": "TOKENWIRE_TARGET", "value": variables["TOKENWIRE_LISTEN"]} in app["env"]
    [mount] = (mount for mount in app["volumeMounts"] if mount in container["volumeMounts"])
    folder = str(tmp_path_factory.mktemp("s"))
    variables = {k: value.replace(mount["mountPath"], folder) for k, value in variables.items()}

    def probes():
        kinds = ("startupProbe", "readinessProbe", "livenessProbe")
        commands = [container[kind]["exec"]["command"] for kind in kinds]
        return [run_command(*command[1:], env=variables).returncode for command in commands]

    assert probes() == [1, 1, 1]
    with replica(variables, listen=None):
        assert probes() == [0, 0, 0]
