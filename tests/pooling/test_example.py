"""The retrieval example as its page runs it, on real Envoy."""

import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import pytest

from tests.support.envoy import EnvoyProcess
from tests.support.servers import ServerProcess, eventually, refused, run_command
from tests.support.snippets import commands
from tokenwire import TokenwireError
from tools.ports import free_port
from tools.workspace import ROOT

PAGE = "examples/README.md"


def routes_to(client, name):
    with suppress(TokenwireError):
        return client.get_model(metadata={"tokenwire-model": name}).model == name


@pytest.mark.skipif(sys.platform != "linux", reason="the tests' Envoy is built for Linux")
def test_three_models_answer_behind_one_address(tmp_path):
    port, replicas = free_port(), []
    changes = {"port_value: 50051": f"port_value: {port}"}
    for command in commands(PAGE, "tokenwire serve"):
        *arguments, _, address = shlex.split(command.rstrip(" &"))[2:]
        replicas.append((arguments, f"127.0.0.1:{(own := free_port())}"))
        changes[f"port_value: {address.rpartition(':')[2]}"] = f"port_value: {own}"
    [envoy_command], [asking] = commands(PAGE, "envoy"), commands(PAGE, "python examples/retrieval")

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        starting = [pool.submit(ServerProcess, *each, listen=at) for each, at in replicas]
        for started in (each for each in starting if not each.exception()):
            stack.enter_context(started.result())
        assert [each.exception() for each in starting] == [None] * 3
        config = ROOT / shlex.split(envoy_command)[2]
        envoy = stack.enter_context(EnvoyProcess(config, tmp_path, port, changes))
        for name in ("embedder", "reranker", "writer"):
            envoy.wait_until_healthy(1, name)
            # Envoy listens a little later than it checks health.
            eventually(partial(routes_to, envoy.client, name))

        _, script, question = shlex.split(asking)
        result = run_command(ROOT / script, question, envoy.target, command=[sys.executable])
        passage, answer = result.stdout.split("\n", 1)
        assert passage.startswith("passage: A lost badge is replaced")
        assert "ten euros" in answer or "10 euros" in answer

        assert len(envoy.client.embed(["No header."]).embeddings[0].values) == 384
        assert len(envoy.client.rerank("No", ["header."]).ranks) == 1
        with refused("NOT_FOUND", "UNKNOWN_MODEL"):
            envoy.client.embed(["a"], model="other", metadata={"tokenwire-model": "other"})
