import tempfile
from pathlib import Path

import pytest

from tests.support.servers import run_command


@pytest.fixture(scope="session")
def gguf(tiny_model):
    """Give the model that starts fastest."""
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
