import os
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from tests.support import gguf_files, tiny_chat, tiny_models
from tests.support.engines import ON_GGUF, TOLERANCES, Engines
from tests.support.reference import Reference, ReferenceTokenizer, file_tokenizer
from tests.support.scripted import ScriptedModel
from tests.support.servers import ServerThread, run_command
from tokenwire_backends.loading.tokenizer import HubTokenizer
from tokenwire_server.constraints.constraint import ConstraintCompiler
from tools import artifacts

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# The tests start hundreds of processes, which would each compile the whole project anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_addoption(parser):
    parser.addoption("--backends", help="the engines to test, separated by commas")
    parser.addoption("--tiny", action="store_true", help="make a model instead of downloading one")
    parser.addoption("--plain", action="store_true", help="with no prefix cache or speculation")
    parser.addoption("--gpu", action="store_true", help="--tiny, on CUDA, on each installed engine")
    parser.addoption("--deepspeed", action="store_true", help="make its environment, and test it")
    parser.addoption("--gpu-path", action="store_true", help="take the GPU path on a CPU")
    parser.addoption(
        "--dtype", choices=TOLERANCES, default="float32", help="for each engine that supports it"
    )


def pytest_configure(config):
    option = config.option
    config.engines = Engines(
        option.backends,
        gpu=option.gpu,
        gpu_path=option.gpu or option.gpu_path,
        plain=option.plain,
        dtype=option.dtype,
    )
    option.tiny |= option.gpu
    config.addinivalue_line("markers", "xdist_group(name): tests that share a server or a model")
    Reference.tolerance = config.engines.tolerance


@pytest.fixture(scope="session", autouse=True)
def _one_compiler_for_each_tokenizer():
    """Share each tokenizer's grammar compiler among the tests.

    A compiler takes half a second to make, and hundreds of tests start a server in this process.
    """
    with mock.patch("tokenwire_server.app.loading.ConstraintCompiler", cache(ConstraintCompiler)):
        yield


@pytest.fixture(scope="session")
def engines(pytestconfig):
    return pytestconfig.engines


@pytest.fixture(scope="session")
def chat_model(pytestconfig, tmp_path_factory):
    """Give SmolLM2-135M-Instruct in float32, or a tiny stand-in, in the format of a backend."""

    @cache
    def build(backend):
        if not pytestconfig.option.tiny:
            return artifacts.gguf_model("f32") if backend in ON_GGUF else artifacts.hub_model()
        if backend == "gguf":
            return build("llama-cpp")
        if backend == "llama-cpp":
            return gguf_files.save_llama(build("transformers"))
        if backend != "transformers":
            return build("transformers")
        return tiny_chat.save(tmp_path_factory.mktemp("chat"))

    return build


@pytest.fixture(scope="session")
def reference(chat_model):
    return Reference(chat_model("transformers"))


@pytest.fixture(scope="session")
def real_server(pytestconfig, engines, chat_model):
    """Give the one server of a backend."""
    # Some tests need an answer to outlast something, and a tiny model is quick.
    context = 8192 if pytestconfig.option.tiny else 640
    options = ("--served-name", "smol", "--context-length", context, "--max-concurrent", 8)
    options += ("--http-listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0")
    # SmolLM2's format is detected by its template, and the tiny stand-in has another.
    options += ("--tool-format", "smollm2") if pytestconfig.option.tiny else ()
    with ExitStack() as stack:
        yield cache(
            lambda name: stack.enter_context(engines.serve(name, chat_model(name), *options))
        )


@pytest.fixture(scope="session")
def sentencepiece_folder(tmp_path_factory):
    return tiny_models.train_tokenizer(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, sentencepiece_folder):
    """Give a tiny model of an architecture, in the format of a backend."""

    @cache
    def build(architecture="llama", backend="transformers", **overrides):
        if backend == "llama-cpp":
            return gguf_files.save_llama(build(architecture, "transformers", **overrides))
        folder = tmp_path_factory.mktemp(architecture)
        return tiny_models.save_model(folder, sentencepiece_folder, architecture, **overrides)

    return build


@pytest.fixture(scope="session")
def tokenizer_folder(pytestconfig, chat_model):
    """Give the chat model's tokenizer, for tests that need no weights."""
    return chat_model("transformers") if pytestconfig.option.tiny else artifacts.hub_tokenizer()


@pytest.fixture(scope="session")
def reference_tokenizer(tokenizer_folder):
    return ReferenceTokenizer(tokenizer_folder)


@pytest.fixture(scope="session")
def byte_level(reference_tokenizer):
    return HubTokenizer(reference_tokenizer.tokenizer, len(reference_tokenizer.tokenizer))


@pytest.fixture(scope="session")
def sentence_piece(sentencepiece_folder):
    return HubTokenizer(file_tokenizer(sentencepiece_folder), tiny_models.VOCAB_SIZE)


@pytest.fixture
def scripted(byte_level):
    """Give a scripted model and a server around it."""
    models = []
    with ExitStack() as stack:

        def start(tokenizer=byte_level, settings=None, **options):
            options.setdefault("end_ids", frozenset({2}))
            model = ScriptedModel(tokenizer, **options)
            server = stack.enter_context(ServerThread(model.backend, **settings or {}))
            stack.callback(model.runner.resume)
            models.append(model)
            return model, server

        yield start
    assert not [rule for model in models for rule in model.runner.violations]


@pytest.fixture(scope="session")
def gguf(tiny_model):
    """Give the model that starts fastest, once its program is cached."""
    return tiny_model("llama", "llama-cpp")


@pytest.fixture
def fails_to_start():
    """Give a function that runs `tokenwire serve` and returns the one line that it fails with."""

    def serve(*arguments, listen="127.0.0.1:0", **options):
        result = run_command("serve", *arguments, "--listen", listen, **options)
        assert result.returncode == 1, result.stderr
        lines = result.stderr.splitlines()
        assert lines[-1].startswith("Error: ")
        assert not [
            line for line in lines[:-1] if line and " INFO " not in line and "%|" not in line
        ]
        return lines[-1]

    return serve


@pytest.fixture
def socket_path():
    # `tmp_path` can be longer than a socket's name may be.
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "socket")
