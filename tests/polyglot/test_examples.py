"""The clients in `examples/`, as `tools.polyglot` has built them, against real servers."""

import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest

from tests.support.envoy import Envoy
from tests.support.fleet import BARE, FragileFleet, on_port, routed
from tests.support.servers import TIMEOUT, ServerProcess, eventually, run_command
from tests.support.snippets import commands
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends import EngineDead
from tokenwire_server.api.grpc import handlers
from tokenwire_server.service import admission
from tools.artifacts import gguf_model
from tools.polyglot import COMMANDS, GENERATED
from tools.ports import free_port
from tools.programs import conda_program

SHORT = "In one sentence: what is a café in Zürich?"
LONG = "Write a very long story about a café in Zürich."


@pytest.fixture(params=COMMANDS)
def ask(request):
    return lambda target, question: run_command(target, question, command=COMMANDS[request.param])


@pytest.fixture(scope="module")
def server(real_server):
    return real_server("llama-cpp")


def greedy(server, question):
    messages = [{"role": "user", "content": question}]
    return server.client.complete(messages=messages, temperature=0, max_tokens=200)


@pytest.fixture(scope="module")
def long_answer(server):
    answer = greedy(server, LONG)
    assert answer.finish_reason == pb.FINISH_REASON_MAX_TOKENS
    return answer.text


def test_it_prints_the_text_that_the_python_client_gets(ask, server):
    expected, result = greedy(server, SHORT), ask(server.target, SHORT)
    assert expected.finish_reason == pb.FINISH_REASON_EOS
    assert not expected.text.isascii()
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{expected.text}\n", "")


def test_it_tells_of_an_answer_that_was_cut(ask, server, long_answer):
    result = ask(server.target, LONG)
    assert (result.returncode, result.stdout) == (0, f"{long_answer}\n")
    assert result.stderr == "cut short: FINISH_REASON_MAX_TOKENS\n"


def test_it_reports_a_refusal_with_its_reason(ask, server):
    result = ask(server.target, "word " * 1000)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("status 3 [PROMPT_TOO_LONG]: chat: the prompt has")


def test_it_reports_a_server_that_is_not_there(ask):
    result = ask(f"127.0.0.1:{free_port()}", SHORT)
    assert result.returncode == 1
    assert result.stderr.startswith("status 14 []: ")


def test_it_reports_a_failure_in_the_middle_of_an_answer(ask, scripted):
    model, server = scripted(chat_template=BARE)
    model.script("Go", "One two", RuntimeError())
    result = ask(server.target, "Go")
    assert (result.returncode, result.stdout) == (1, "One two")
    assert result.stderr.startswith("status 13 [JOB_FAILED]: ")


def test_it_sets_a_deadline_and_retries_a_full_queue(ask, scripted):
    model, server = scripted(slots=1, chat_template=BARE, settings={"max_queue": 0})
    model.script("Go", "At last", 2)
    model.runner.pause()
    occupant = server.stub.Generate(pb.GenerateRequest(prompt="Stay"))
    server.wait_for_load(running=1)
    with (
        # With the longest pause, two tries suffice.
        mock.patch.object(admission, "_MIN_RETRY_SECONDS", 2),
        mock.patch.object(handlers, "Record", wraps=handlers.Record) as calls,
        ThreadPoolExecutor() as pool,
    ):
        result = pool.submit(ask, server.target, "Go")
        eventually(lambda: calls.call_count or result.done())
        occupant.cancel()
        model.runner.resume()
        assert (result.result().stdout, result.result().stderr) == ("At last\n", "")
    assert calls.call_count > 1
    assert all(0 < call.args[1] < 125 for call in calls.call_args_list)


@pytest.mark.parametrize("route", ["direct", "envoy"])
@pytest.mark.parametrize("fate", ["die", "freeze", "crash"])
@pytest.mark.parametrize("language", COMMANDS)
def test_a_request_brings_down_at_most_two_replicas(scripted, tmp_path, language, fate, route):
    with FragileFleet(fate, scripted) as fleet, routed(route, fleet.ports, tmp_path) as target:
        if (language, route) == ("go", "direct"):
            target = fleet.by_name()  # Go takes no list of addresses.
        direct = dict.fromkeys(("grpc_proxy", "http_proxy", "https_proxy", "HTTPS_PROXY"), "")
        result = run_command(target, "Go", command=COMMANDS[language], env=direct)
        assert (result.returncode, result.stdout) == (1, "")
        assert result.stderr.startswith(("status 14 [ENGINE_DEAD]", "status 14 []", "status 1 []"))
        fleet.assert_victims(1, 2)  # A policy's second attempt may meet the dying replica again.


@pytest.mark.parametrize("route", ["direct", "envoy"])
def test_typescript_resumes_a_stream_whose_replica_is_killed(route, long_answer, tmp_path):
    ports = [free_port(), free_port()]
    with ExitStack() as stack:
        flags = (gguf_model("f32"), "--metrics-listen=127.0.0.1:0")
        replicas = [
            stack.enter_context(ServerProcess(*flags, listen=f"127.0.0.1:{p}")) for p in ports
        ]
        target = f"ipv4:{','.join(replica.target for replica in replicas)}"
        if route == "envoy":
            envoy = stack.enter_context(Envoy(tmp_path, ports))
            envoy.wait_until_healthy(2)
            target = envoy.target
        command = [*COMMANDS["typescript"], target, LONG]
        client = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(client.kill)
        head = client.stdout.read(40)
        idle, busy = sorted(replicas, key=lambda r: r.metrics()("tokenwire_requests_running"))
        busy.process.kill()
        assert (head + client.stdout.read()).decode() == f"{long_answer}\n"
        assert client.wait(TIMEOUT) == 0
        idle.wait_for_log("status=OK finish=MAX_TOKENS resumed=True")


def test_typescript_gives_up_when_its_request_has_killed_two_engines(scripted):
    addresses, spoken = [f"127.0.0.1:{free_port()}" for _ in range(3)], set()

    def one_token_and_die(model, _):
        if model in spoken:
            raise EngineDead("poisoned")
        spoken.add(model)
        return model.filler

    for address in addresses:
        model, _ = scripted(chat_template=BARE, settings={"listen": (address,)})
        model.runner.next_token = partial(one_token_and_die, model)
    result = run_command(f"ipv4:{','.join(addresses)}", "Go", command=COMMANDS["typescript"])
    assert (result.returncode, result.stdout, len(spoken)) == (1, "aa", 2)
    assert result.stderr.startswith("status 14 [ENGINE_DEAD]")


def test_typescript_outlives_the_restart_of_its_only_replica(scripted):
    settings = on_port(port := free_port())
    model, first = scripted(chat_template=BARE, settings=settings)
    model.script("Go", EngineDead("poisoned"))
    with ThreadPoolExecutor() as pool:
        result = pool.submit(run_command, f"127.0.0.1:{port}", "Go", command=COMMANDS["typescript"])
        assert first.exit_status.result(TIMEOUT) == 1
        with socket.create_server(("127.0.0.1", port)) as not_yet_a_server:
            not_yet_a_server.accept()[0].close()
        scripted(chat_template=BARE, settings=settings)
    assert (result.result().returncode, result.result().stdout) == (0, "a" * 200 + "\n")


def grpcurl(page, server, folder="."):
    """Return the messages that the page's command prints."""
    program = conda_program("grpcurl", "grpcurl") or pytest.skip("grpcurl needs micromamba")
    [line] = commands(page, "grpcurl")
    line = line.replace("grpcurl", str(program), 1).replace("localhost:50051", server.target)
    result = run_command("-c", f"cd {folder} && {line}", command=["sh"])
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads("[" + result.stdout.replace("\n}\n{", "},{") + "]")


def test_grpcurl_gets_the_same_text(server):
    text = "".join(message.get("text", "") for message in grpcurl("examples/README.md", server))
    assert text == greedy(server, "Hello").text


def test_the_grpcurl_line_of_the_readme_streams(server, tmp_path):
    [make_token] = commands("README.md", "mkdir")
    assert run_command("-c", f"cd {tmp_path} && {make_token}", command=["sh"]).returncode == 0
    *earlier, last = grpcurl("README.md", server, tmp_path)
    assert "start" in (earlier or [last])[0]
    assert last["usage"]["prompt_tokens"] == len(
        server.client.tokenize("Once upon a time").token_ids
    )
    assert last["finish_reason"]


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("csharp/Generation.cs", "namespace Tokenwire.V1 {"),
        ("go/tokenwire/v1/generation_grpc.pb.go", "package tokenwirev1"),
        ("java/com/tokenwire/v1/GenerateRequest.java", "package com.tokenwire.v1;"),
        ("java/com/tokenwire/v1/GenerationServiceGrpc.java", "package com.tokenwire.v1;"),
        ("python/tokenwire/v1/generation_pb2_grpc.py", "import grpc"),
    ],
)
def test_buf_generate_puts_each_language_in_its_package(file, line):
    assert line in (GENERATED / file).read_text().splitlines()
