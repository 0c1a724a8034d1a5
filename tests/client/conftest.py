import pytest

from tests.support.pauses import record_pauses


@pytest.fixture(scope="session")
def server(real_server):
    return real_server("llama-cpp")


@pytest.fixture
def pauses(monkeypatch):
    return record_pauses(monkeypatch)
