"""A server that runs out of memory as it starts says so in one line."""

import os
import sys

import pytest

from tests.support.servers import TOKENWIRE, run_command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux obeys `ulimit -v`")

FLAGS = ("--backend=python", "--loop-text=delta", "--listen=127.0.0.1:0")
# A backend that fails as each library does.
FAILING = """
import mmap, os, time
import psutil
from tokenwire_backends import LoadError
from tokenwire_backends.loading import host

if (how := os.environ["HOW"]) == "Python":
    bytearray(2**60)
if how == "blamed on a file":
    try:
        mmap.mmap(-1, 2**60)
    except OSError as error:
        raise LoadError("cannot load the weights; download them again") from error
if how == "a container":
    no_swap = psutil.swap_memory()._replace(free=0)
    psutil.swap_memory, host.free_memory = lambda: no_swap, lambda: 10 * 2**20
    time.sleep(60)
"""


def last_words(result):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("Python", "MemoryError"),
        ("blamed on a file", "Cannot allocate memory"),
        ("a container", "10 MiB is left"),
    ],
)
def test_the_line_names_the_cause(tmp_path, how, cause):
    (tmp_path / "failing.py").write_text(FAILING)
    env = {"HOW": how, "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    line = last_words(run_command("serve", "failing:loop", *FLAGS, env=env))
    assert line.startswith("Error: the server is out of memory (")
    assert line.endswith(f"{cause}); give it more memory, or serve a smaller or a quantized model")


def test_a_limit_on_addresses_is_named():
    command = ("sh", "-c", 'ulimit -v 150000 && exec "$@"', "sh", *TOKENWIRE)
    line = last_words(run_command("serve", "never:reached", *FLAGS, command=command))
    assert line.startswith("Error: the server is out of memory (")
    assert line.endswith("raise `ulimit -v` above 150000")
