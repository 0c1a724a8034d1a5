"""The manifests on a real control plane, and their pods' settings on a real server."""

import re
import shutil
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
import yaml

from tests.deploy.cluster import ControlPlane
from tests.deploy.replicas import replica, seconds_to_stop
from tests.support.scrape import Scrape
from tests.support.servers import eventually, refused, run_command
from tests.support.snippets import commands
from tokenwire.v1 import generation_pb2 as pb
from tools.ports import free_port
from tools.workspace import ROOT

VARIANTS = sorted(folder.name for folder in (ROOT / "deploy/kubernetes").iterdir())
NETWORKED = [name for name in VARIANTS if name != "sidecar"]


@pytest.fixture(scope="module")
def cluster(program, tmp_path_factory):
    with ExitStack() as stack:
        cluster = ControlPlane(stack, tmp_path_factory.mktemp("cluster"), program)
        cluster.define("gateway.networking.k8s.io", "HTTPRoute")
        cluster.define("inference.networking.k8s.io", "InferencePool")
        yield cluster


@pytest.fixture(scope="module")
def pod_of(cluster):
    """Give a function that applies a variant in a namespace of its name.

    The function returns a server's pod that the controllers then made.
    """

    @cache
    def apply(name):
        cluster.kubectl("create", "namespace", name)
        policy = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        assert not cluster.kubectl("label", "namespace", name, *policy).returncode
        folder = ROOT / "deploy/kubernetes" / name
        result = cluster.kubectl("apply", "-n", name, "--validate=strict", "-k", folder)
        assert (result.returncode, result.stderr) == (0, "")
        return cluster.wait_for(lambda: pods_with(cluster, name, "tokenwire"))[0]

    return apply


def containers_of(pod):
    containers = (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"])
    return {container["name"]: container for container in containers}


def pods_with(cluster, namespace, container):
    return [pod for pod in cluster.get(namespace, "pods") if container in containers_of(pod)]


def by_name(items):
    return {item["metadata"]["name"]: item for item in items}


def selects(labels, pod):
    return labels.items() <= pod["metadata"]["labels"].items()


def server_in(pod):
    server = containers_of(pod)["tokenwire"]
    return server, {variable["name"]: variable["value"] for variable in server["env"]}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_restricted_namespace_admits_it_and_its_grace_outlasts_the_drain(pod_of, variant):
    server, variables = server_in(pod := pod_of(variant))
    assert server["securityContext"]["readOnlyRootFilesystem"]
    assert {"/cache", "/tmp"} <= {mount["mountPath"] for mount in server["volumeMounts"]}
    assert pod["spec"]["securityContext"]["fsGroupChangePolicy"] == "OnRootMismatch"
    assert pod["spec"]["terminationGracePeriodSeconds"] >= seconds_to_stop(variables)


@pytest.mark.parametrize("variant", NETWORKED)
def test_its_tokens_come_from_a_secret_that_the_operator_makes(cluster, pod_of, variant):
    server, variables = server_in(pod := pod_of(variant))
    file = Path(variables["TOKENWIRE_TOKEN_FILE"])
    [mount] = (each for each in server["volumeMounts"] if each["mountPath"] == str(file.parent))
    [secret] = (each["secret"] for each in pod["spec"]["volumes"] if each["name"] == mount["name"])
    assert "subPath" not in mount
    assert (secret["defaultMode"], pod["spec"]["securityContext"]["fsGroup"]) == (0o440, 10001)
    assert cluster.get(variant, "secrets") == []
    [command] = commands("docs/deployment.md", "kubectl create secret")
    assert command.endswith(f" {secret['secretName']} --from-file=secrets/{file.name}")


def open_ports(cluster, pod, labels, namespace=None):
    """Give the pod's ports that a pod with these labels may reach, by Kubernetes' rules."""
    home = pod["metadata"]["namespace"]
    caller = {"metadata": {"labels": labels}}
    place = {"metadata": {"labels": {"kubernetes.io/metadata.name": namespace or home}}}

    def admits(peer):
        places = peer.get("namespaceSelector")
        near = selects(places["matchLabels"], place) if places else namespace is None
        return near and selects(peer.get("podSelector", {}).get("matchLabels", {}), caller)

    policies = [each["spec"] for each in cluster.get(home, "networkpolicies")]
    policies = [each for each in policies if selects(each["podSelector"]["matchLabels"], pod)]
    assert policies, "without a policy, every port is open"
    [container] = pod["spec"]["containers"]
    numbers = {port["name"]: port["containerPort"] for port in container["ports"]}
    rules = (
        rule for each in policies for rule in each["ingress"] if any(map(admits, rule["from"]))
    )
    return {numbers[port["port"]] for rule in rules for port in rule["ports"]}


@pytest.mark.parametrize("variant", NETWORKED)
def test_only_its_clients_and_prometheus_can_connect(cluster, pod_of, variant):
    pod, client = pod_of(variant), {"tokenwire-client": "true"}
    assert open_ports(cluster, pod, client) == {50051, 8000}
    assert open_ports(cluster, pod, {}, "monitoring") == {9090}
    assert open_ports(cluster, pod, {}) == open_ports(cluster, pod, client, "other") == set()


def test_the_gateway_and_the_picker_reach_only_what_they_need(cluster, pod_of):
    pod = pod_of(namespace := "inference-gateway")
    [picker] = cluster.wait_for(lambda: pods_with(cluster, namespace, "picker"))
    [parent] = cluster.get(namespace, "httproutes")[0]["spec"]["parentRefs"]
    gateway = {"gateway.networking.k8s.io/gateway-name": parent["name"]}
    assert open_ports(cluster, pod, gateway) == {8000}
    assert open_ports(cluster, pod, picker["metadata"]["labels"]) == {9090}
    assert open_ports(cluster, picker, gateway) == {9002}
    assert open_ports(cluster, picker, {"tokenwire-client": "true"}) == set()


def test_the_service_the_budget_and_the_autoscaler_find_the_pods(cluster, pod_of):
    pod = pod_of("service")
    (server, variables), services = server_in(pod), by_name(cluster.get("service", "services"))
    grpc, http = services["tokenwire"]["spec"], services["tokenwire-http"]["spec"]
    assert grpc["clusterIP"] == "None" != http["clusterIP"]
    assert selects(grpc["selector"], pod)
    assert selects(http["selector"], pod)
    ports = {port["name"]: port["containerPort"] for port in server["ports"]}
    assert ports[grpc["ports"][0]["targetPort"]] == 50051
    assert variables["TOKENWIRE_HTTP_LISTEN"] == f"0.0.0.0:{ports[http['ports'][0]['targetPort']]}"
    # The Deployment names no number, so it is the autoscaler that has asked for two.
    cluster.wait_for(lambda: cluster.get("service", "pdb")[0]["status"]["expectedPods"] == 2)


def test_the_probes_and_the_autoscaler_name_what_a_server_offers(cluster, pod_of):
    container, variables = server_in(pod_of("service"))
    [autoscaler] = cluster.get("service", "hpa")
    with replica(variables) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.stranger.health(container[probe]["grpc"]["service"])
        with refused("UNAUTHENTICATED", "BAD_TOKEN"):
            server.stranger.get_model()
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


def test_the_route_the_pool_and_the_picker_find_each_other(cluster, pod_of):
    pod = pod_of(namespace := "inference-gateway")
    [route], [pool] = cluster.get(namespace, "httproutes"), cluster.get(namespace, "inferencepools")
    [picker] = cluster.wait_for(lambda: pods_with(cluster, namespace, "picker"))
    name, pool = pool["metadata"]["name"], pool["spec"]
    assert route["spec"]["rules"][0]["backendRefs"][0]["name"] == name
    assert [selects(pool["selector"]["matchLabels"], p) for p in (pod, picker)] == [True, False]
    [port] = pool["targetPorts"]
    assert server_in(pod)[1]["TOKENWIRE_HTTP_LISTEN"] == f"0.0.0.0:{port['number']}"

    reference = pool["endpointPickerRef"]
    service = by_name(cluster.get(namespace, "services"))[reference["name"]]["spec"]
    assert selects(service["selector"], picker)
    assert service["ports"][0]["port"] == reference["port"]["number"]
    assert f"--pool-name={name}" in containers_of(picker)["picker"]["args"]
    account = f"--as=system:serviceaccount:{namespace}:{picker['spec']['serviceAccountName']}"
    for kind, answer in [("pods", "yes"), ("inferencepools", "yes"), ("secrets", "no")]:
        result = cluster.kubectl("auth", "can-i", "watch", kind, "-n", namespace, account)
        assert result.stdout.strip() == answer


def test_the_picker_names_the_port_and_the_gauges_of_a_server(cluster, pod_of, scripted):
    _, variables = server_in(pod_of("inference-gateway"))
    [data] = (each["data"] for each in cluster.get("inference-gateway", "configmaps"))
    config = yaml.safe_load(data["picker-config.yaml"])
    plugins = {plugin["type"]: plugin.get("parameters") for plugin in config["plugins"]}
    port = plugins["metrics-data-source"]["port"]
    assert variables["TOKENWIRE_METRICS_LISTEN"] == f"0.0.0.0:{port}"

    address = f"127.0.0.1:{free_port()}"
    model, server = scripted(
        slots=1, adapters={"sql": 0, "law": 0}, settings={"metrics_listen": address}
    )
    model.runner.pause()
    calls = [server.stub.Generate(pb.GenerateRequest(prompt="Go")) for _ in range(3)]
    server.wait_for_load(running=1, waiting=2)
    [gauges] = plugins["core-metrics-extractor"]["engineConfigs"]
    eventually(lambda: Scrape(f"http://{address}").samples(gauges["kvUsageSpec"]))
    scrape = Scrape(f"http://{address}")
    assert (scrape(gauges["runningRequestsSpec"]), scrape(gauges["queuedRequestsSpec"])) == (1, 2)
    [adapters] = scrape.samples(gauges["loraSpec"])
    assert adapters.labels == {"running_lora_adapters": "law,sql", "max_lora": "2"}
    for call in calls:
        call.cancel()


def test_each_folder_takes_its_own_image_name(program, tmp_path):
    copy = shutil.copytree(ROOT / "deploy/kubernetes", tmp_path / "kubernetes")
    for file in copy.glob("*/kustomization.yaml"):
        file.write_text(file.read_text().replace("newName: ", f"newName: {file.parent.name}/"))
    for variant in VARIANTS:
        kubectl = program("kubernetes-client", "kubectl")
        rendered = run_command("kustomize", copy / variant, command=[kubectl]).stdout
        owner = "service" if variant == "inference-gateway" else variant
        assert set(re.findall(r"image: (\S*tokenwire):", rendered)) == {f"{owner}/tokenwire"}


def test_the_sidecars_probes_and_http_pass_on_its_sockets(pod_of, tmp_path_factory):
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
        path = variables["TOKENWIRE_HTTP_LISTEN"].removeprefix("unix:")
        assert path.startswith(folder)
        request = ("--fail", "--noproxy", "*", "--unix-socket", path, "http://localhost/v1/models")
        assert run_command(*request, command=["curl"]).returncode == 0
