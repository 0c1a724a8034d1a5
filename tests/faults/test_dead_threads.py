"""A thread that dies is replaced, or else ends the server. No request waits for it."""

import errno
import os
import secrets
import threading

import pytest

from tests.support.servers import TIMEOUT, ServerProcess, refused
from tokenwire_server.constraints import compiled, worker

NO_FILES = OSError(errno.EMFILE, os.strerror(errno.EMFILE))
LOOP = """
import asyncio, sys, threading

async def generate(prompt):
    if prompt == "our thread":
        asyncio.get_running_loop().call_soon(sys.exit)
        await asyncio.sleep(60)
    own = threading.Thread(target=lambda: 1 / 0)
    own.start()
    own.join()
    yield "still here"
"""


class Panic(BaseException):
    """What an extension in Rust raises."""


def raising(error):
    def fail(*_):
        raise error

    return fail


def assert_answers(server):
    assert server.client.complete("Go", regex="a{3}b", timeout=TIMEOUT).text == "aaab"
    server.wait_for_load(running=0)


@pytest.mark.parametrize(
    ("owner", "name", "error", "cause"),
    [
        (compiled.CompiledGrammar, "_advance", Panic("secret"), "thread died: Panic"),
        (compiled.CompiledGrammar, "_wait_for_job", NO_FILES, "thread died: [Errno 24] Too many"),
        (worker.Worker, "_reply_within", NO_FILES, "Too many open files"),
        (worker.ForkServer, "fork", NO_FILES, "Too many open files"),
    ],
    ids=["in mid-answer", "between jobs", "during a call", "no worker"],
)
def test_a_fault_fails_the_request_with_its_cause_and_frees_its_slot(
    scripted, monkeypatch, caplog, owner, name, error, cause
):
    _, server = scripted(slots=1)
    regex = f"(?P<n{secrets.token_hex(8)}>[ab]{{40}})"  # No earlier test has compiled this one.
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, raising(error))
        with refused("INTERNAL", "JOB_FAILED"):
            server.client.complete("Go", regex=regex, timeout=TIMEOUT)
    assert cause in caplog.text
    assert "secret" not in caplog.text
    assert server.client.complete("Go", regex=regex, timeout=TIMEOUT).text == "a" * 40


def test_a_thread_that_cannot_start_fails_only_its_request(scripted, monkeypatch, caplog):
    _, server = scripted()
    start = threading.Thread.start

    def start_others(thread):
        if thread.name == "grammar":
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_others)
        with refused("INTERNAL", "JOB_FAILED"):
            assert_answers(server)
    assert "could not start: can't start new thread" in caplog.text
    assert_answers(server)


def test_the_death_of_our_thread_ends_the_server_and_that_of_a_loops_own_does_not(tmp_path):
    (tmp_path / "mortal.py").write_text(LOOP)
    with ServerProcess(
        "mortal:generate", "--backend=python", "--loop-text=delta", cwd=tmp_path
    ) as server:
        assert server.client.complete("its own thread").text == "still here"
        server.wait_for_log("ZeroDivisionError")
        assert server.client.health()
        with refused("UNAVAILABLE", "ENGINE_DEAD"):
            server.client.complete("our thread", timeout=TIMEOUT)
        assert server.process.wait(TIMEOUT) == 1
        server.wait_for_log("the thread 'loops' ended with SystemExit")
