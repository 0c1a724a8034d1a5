"""The server as a process: sockets, variables, reflection and signals."""

import re
import signal
import socket
import sys
import time

import psutil
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support.servers import (
    TIMEOUT,
    ServerProcess,
    eventually,
    refused,
    run_command,
    text_of,
    tokens_of,
)
from tokenwire import Client
from tokenwire.v1 import generation_pb2 as pb
from tools.artifacts import gguf_model
from tools.workspace import ROOT

STORY = "Once upon a time"


def test_a_second_server_leaves_the_first_untouched(gguf, fails_to_start, socket_path):
    unix = f"unix:{socket_path}"
    with ServerProcess(gguf, "--listen", unix) as first:
        tcp = first.wait_for_log(r"serving .*(127\.0\.0\.1:\d+)")[1]
        assert "already in use" in fails_to_start(gguf, listen=tcp)
        assert "already in use" in fails_to_start(
            gguf, listen=tcp.replace("127.0.0.1", "localhost")
        )
        assert "another server is listening" in fails_to_start(gguf, listen=unix)
        for target in (tcp, unix):
            with Client(target) as client:
                assert client.complete("a", max_tokens=1).finish_reason


def test_a_stale_socket_is_replaced_but_another_file_is_not(gguf, fails_to_start, socket_path):
    socket_path.write_text("precious")
    assert "not a socket" in fails_to_start(gguf, listen=f"unix:{socket_path}")
    assert socket_path.read_text() == "precious"
    socket_path.unlink()
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(socket_path))
    with ServerProcess(gguf, listen=f"unix:{socket_path}") as server:
        assert server.client.health()


def test_every_setting_is_a_variable_and_a_flag_beats_it(gguf):
    variables = {
        "TOKENWIRE_MODEL": str(gguf),
        "TOKENWIRE_LISTEN": "127.0.0.1:0",
        "TOKENWIRE_SERVED_NAME": "from-variable",
        "TOKENWIRE_CONTEXT_LENGTH": "64",
        "TOKENWIRE_STOP": "the end",
        "TOKENWIRE_DEFAULT": '["temperature=0.25", "top_k=3"]',
    }
    with ServerProcess("--context-length", 32, env=variables, listen=None) as server:
        model = server.client.get_model()
    assert (model.model, model.context_length) == ("from-variable", 32)
    assert model.defaults.added_stop_sequences == ["the end"]
    assert (model.defaults.sampling.temperature, model.defaults.sampling.top_k) == (0.25, 3)


def test_a_variable_that_nothing_reads_is_named_without_its_value():
    unknown = ("MAX_CONCURENT", "TOKNE", "QQQ", "OTHER_PORT")
    known = ("TARGET", "TOKEN", "CA_CERT", "ISA", "SERVED_NAME")
    injected = ("SERVICE_HOST", "SERVICE_PORT_GRPC", "PORT", "PORT_50051_TCP_ADDR")
    names = (*unknown, *known, *injected, *(f"GPU_{name}" for name in injected))
    variables = {f"TOKENWIRE_{name}": "xyzzy" for name in names}
    log = run_command("serve", "absent.gguf", "--backend=none", env=variables).stderr
    hints = dict(re.findall(r"WARNING TOKENWIRE_(\w+) is not a setting.*; (.*)", log))
    assert hints.keys() == set(unknown)
    assert hints["MAX_CONCURENT"] == "did you mean TOKENWIRE_MAX_CONCURRENT?"
    assert hints["TOKNE"] == "did you mean TOKENWIRE_TOKEN?"
    assert hints["QQQ"] == "see `tokenwire serve --help`"
    assert "xyzzy" not in log


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_each_version_of_reflection_describes_all_that_it_lists(scripted, version):
    _, server = scripted()
    info = server.channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )

    def ask(**question):
        [answer] = info(iter([reflection_pb2.ServerReflectionRequest(**question)]))
        return answer

    names = [each.name for each in ask(list_services="").list_services_response.service]
    assert {"grpc.reflection.v1.ServerReflection", "tokenwire.v1.GenerationService"} < set(names)
    for name in names:
        files = ask(file_containing_symbol=name).file_descriptor_response.file_descriptor_proto
        file = FileDescriptorProto.FromString(files[0])
        assert f"{file.package}.{file.service[0].name}" == name


def test_reflection_describes_the_whole_contract(gguf):
    with ServerProcess(gguf) as server:
        database = ProtoReflectionDescriptorDatabase(server.channel)
        assert "grpc.health.v1.Health" in database.get_services()
        pool = DescriptorPool(database)
        service = pool.FindServiceByName("tokenwire.v1.GenerationService")
        embedding = pool.FindServiceByName("tokenwire.v1.EmbeddingService")
    assert set(embedding.methods_by_name) == {"Embed", "Rerank"}
    assert set(service.methods_by_name) == {
        "Generate",
        "Complete",
        "Score",
        "Tokenize",
        "Detokenize",
        "GetModel",
    }


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_three_open_streams_finish(signum, reference):
    with ServerProcess(gguf_model("f32"), "--drain-seconds", TIMEOUT) as server:
        streams = [server.client.generate(STORY, temperature=0, max_tokens=64) for _ in range(3)]
        heads = [next(stream) for stream in streams]
        server.process.send_signal(signum)
        eventually(lambda: not server.client.health())
        assert server.client.health("liveness")
        with refused("UNAVAILABLE", "SHUTTING_DOWN"):
            server.client.complete(STORY)
        for head, stream in zip(heads, streams, strict=True):
            reference.assert_greedy(STORY, tokens_of([head, *stream]), 64)
        assert server.process.wait(TIMEOUT) == 0
        assert "Traceback" not in server.log


def test_a_second_signal_stops_at_once():
    with ServerProcess(gguf_model("f32"), "--drain-seconds", TIMEOUT * 2) as server:
        stream = server.client.generate(STORY, suppress_eos=True)
        next(stream)
        server.process.terminate()
        server.wait_for_log("draining")
        server.process.terminate()
        with refused("UNAVAILABLE", "SHUTTING_DOWN"):
            list(stream)
        assert server.process.wait(TIMEOUT) == 0


def test_a_pause_is_no_freeze_but_one_that_holds_the_gil_still_ends_the_process():
    program = (
        "import tokenwire.cli, tokenwire_server.app.watchdog as watchdog;"
        "watchdog.LAST_RESORT_MARGIN_SECONDS = 0.5; tokenwire.cli.main()"
    )
    loop = ("tests.support.unruly_loop:obey", "--backend=python", "--loop-text=delta")
    command = (sys.executable, "-c", program)
    with ServerProcess(*loop, "--watchdog-seconds=2", command=command, cwd=ROOT) as server:
        process = psutil.Process(server.process.pid)
        stream = server.stub.Generate(pb.GenerateRequest(prompt="pause"))
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        time.sleep(3)
        process.resume()
        assert text_of(stream) == "done"
        assert server.client.health()

        with refused("UNAVAILABLE", ""):
            server.client.complete("freeze")
        assert server.process.wait(TIMEOUT) == 1
        server.wait_for_log(r'loops.py", line \d+ in freezes_the_interpreter')
