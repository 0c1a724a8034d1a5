from contextlib import ExitStack
from functools import cache

import pytest
from hypothesis import HealthCheck, settings
from transformers import AutoTokenizer

from tests.support import tiny_models
from tests.support.reference import Reference
from tests.support.scripted import ScriptedModel
from tests.support.servers import ServerProcess, ServerThread
from tokenwire_backends.transformers.tokenizer import HubTokenizer
from tools import artifacts

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

BACKENDS = ("llama-cpp", "transformers")


@pytest.fixture(scope="session")
def reference():
    return Reference(artifacts.hub_model())


@pytest.fixture(scope="session")
def real_server():
    """Gives the one server of a backend: SmolLM2-135M-Instruct in float32."""
    with ExitStack() as stack:

        @cache
        def start(backend):
            model = artifacts.gguf_model("f32") if backend == "llama-cpp" else artifacts.hub_model()
            options = ("--served-name", "smol", "--context-length", 640, "--max-concurrent", 8)
            return stack.enter_context(ServerProcess(model, *options))

        yield start


@pytest.fixture(scope="session")
def sentencepiece_folder(tmp_path_factory):
    return tiny_models.train_tokenizer(tmp_path_factory.mktemp("sentencepiece"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, sentencepiece_folder):
    """Gives a tiny model of an architecture, in the format of a backend."""

    @cache
    def build(architecture="llama", backend="transformers"):
        if backend == "llama-cpp":
            folder = build(architecture, "transformers")
            return artifacts.convert_to_gguf(folder, folder.with_suffix(".gguf"), "f32")
        folder = tmp_path_factory.mktemp(architecture)
        return tiny_models.save_model(folder, sentencepiece_folder, architecture)

    return build


@pytest.fixture(scope="session")
def byte_level(reference):
    return HubTokenizer(reference.tokenizer, len(reference.tokenizer))


@pytest.fixture(scope="session")
def sentence_piece(sentencepiece_folder):
    return HubTokenizer(AutoTokenizer.from_pretrained(sentencepiece_folder), tiny_models.VOCAB_SIZE)


@pytest.fixture
def scripted(byte_level):
    """Gives a scripted model and a server around it."""
    models = []
    with ExitStack() as stack:

        def start(tokenizer=byte_level, settings=None, **options):
            options.setdefault("end_ids", frozenset({2}))
            model = ScriptedModel(tokenizer, **options)
            settings = {"max_concurrent": model.runner.sizes.slots, **(settings or {})}
            server = stack.enter_context(ServerThread(model.backend, **settings))
            stack.callback(model.runner.resume)
            model.runner.batches.clear()
            models.append(model)
            return model, server

        yield start
    assert not [rule for model in models for rule in model.runner.violations]
