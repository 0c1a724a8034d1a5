"""The server as a process: sockets, variables, reflection and signals."""

import signal
import socket
import tempfile
from pathlib import Path

import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support.servers import PATIENCE, ServerProcess, refused
from tokenwire import Client
from tools.artifacts import gguf_model


@pytest.fixture
def socket_path():
    # Not under `tmp_path`, which can be longer than a socket's name may be.
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "socket")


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


def test_reflection_describes_the_whole_contract(gguf):
    with ServerProcess(gguf) as server:
        database = ProtoReflectionDescriptorDatabase(server.channel)
        assert "grpc.health.v1.Health" in database.get_services()
        service = DescriptorPool(database).FindServiceByName("tokenwire.v1.GenerationService")
    assert set(service.methods_by_name) == {
        "Generate",
        "Complete",
        "Tokenize",
        "Detokenize",
        "GetModel",
    }


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_open_streams_with_a_status_and_exits_cleanly(signum):
    with ServerProcess(gguf_model("f32")) as server:
        stream = server.client.generate("Once", suppress_eos=True)
        next(stream)
        server.process.send_signal(signum)
        with refused("UNAVAILABLE", "SHUTTING_DOWN"):
            list(stream)
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log
