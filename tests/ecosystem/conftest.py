import pytest

from tests.support.servers import ServerProcess

CONTEXT_LENGTH = 1024


@pytest.fixture(scope="package")
def server(chat_model):
    options = ("--served-name", "smol", "--context-length", CONTEXT_LENGTH, "--max-concurrent", 8)
    options += ("--device", "cpu", "--dtype", "float32", "--http-listen", "127.0.0.1:0")
    with ServerProcess(chat_model("transformers"), *options) as server:
        yield server


@pytest.fixture(scope="package")
def overlong():
    return " word" * CONTEXT_LENGTH
