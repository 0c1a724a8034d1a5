import pytest


@pytest.fixture(scope="session")
def server(real_server):
    return real_server("llama-cpp")
