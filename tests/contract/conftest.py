"""Every test in this folder runs against every backend."""

import pytest

from tests.conftest import BACKENDS
from tests.support.servers import ServerProcess


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def server(real_server, backend):
    return real_server(backend)


@pytest.fixture(scope="session")
def client(server):
    return server.client


@pytest.fixture(scope="session")
def tiny_server(tiny_model, backend):
    """A model with a SentencePiece vocabulary and a BOS, and a cache too small for all slots."""
    sizes = ("--context-length", 128, "--cache-tokens", 256, "--threads", 1)
    with ServerProcess(tiny_model("llama", backend), *sizes) as server:
        yield server
