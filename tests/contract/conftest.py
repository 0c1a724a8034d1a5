"""Every test in this folder runs against every backend that works on token ids."""

import pytest

from tests.support import tiny_models
from tests.support.engines import ON_GGUF
from tools import artifacts


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        # One worker takes all of a backend's tests, so that each of its servers starts once.
        names = metafunc.config.engines.names
        cases = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names]
        metafunc.parametrize("backend", cases, indirect=True, scope="session")


@pytest.fixture(scope="session")
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def server(real_server, backend):
    return real_server(backend)


@pytest.fixture(scope="session")
def client(server):
    return server.client


@pytest.fixture
def exact(engines):
    if engines.tolerance:
        pytest.skip("a sampled answer repeats exactly only in float32 on a CPU")


@pytest.fixture(scope="session")
def loras(tiny_model, tmp_path_factory, backend, pytestconfig):
    """Give PEFT folders by name, or none if the backend takes none or cannot convert offline."""
    if backend in ("exllamav2", "gguf") or (backend == "llama-cpp" and pytestconfig.option.tiny):
        return {}
    return {
        name: tiny_models.save_adapter(tmp_path_factory.mktemp(name), tiny_model(), "lora", seed)
        for seed, name in enumerate(("legal", "medical"))
    }


@pytest.fixture(scope="session")
def tiny_server(engines, tiny_model, backend, loras):
    """Serve a model with a SentencePiece vocabulary, a BOS, and a cache too small for all slots."""
    options = ["--context-length", 128, "--http-listen", "127.0.0.1:0"]
    if backend != "vllm":
        options += ["--cache-tokens", 512 if backend == "exllamav2" else 256]
    for name, folder in loras.items():
        path = artifacts.convert_lora_to_gguf(folder) if backend == "llama-cpp" else folder
        options += ["--adapter", f"{name}={path}"]
    model = tiny_model("llama", "llama-cpp" if backend in ON_GGUF else "transformers")
    with engines.serve(backend, model, *options) as server:
        yield server
