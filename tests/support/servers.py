"""Real servers on loopback: the command in its own process, or a given backend on a thread."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import pytest

from tests.support.scrape import Scrape
from tokenwire import Client, TokenwireError
from tokenwire.v1.generation_pb2_grpc import GenerationServiceStub
from tokenwire_server.app.server import Server
from tokenwire_server.settings import Settings

TOKENWIRE = (sys.executable, "-m", "tokenwire")
# The timeouts only keep a broken test from hanging. A program may compile or install as it starts.
TIMEOUT = 60
START_TIMEOUT = 300


def eventually(condition, timeout=TIMEOUT):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk.token_ids]


def text_of(chunks):
    return "".join(chunk.text for chunk in chunks)


def run_command(*arguments, stdin="", env=None, command=TOKENWIRE):
    return subprocess.run(
        [*command, *map(str, arguments)],
        input=stdin,
        env={**os.environ, **(env or {})},
        capture_output=True,
        encoding="utf-8",
        timeout=START_TIMEOUT,
        check=False,
    )


@contextmanager
def refused(code, reason, field=None):
    with pytest.raises(TokenwireError) as caught:
        yield caught
    assert (caught.value.code.name, caught.value.reason) == (code, reason)
    assert field is None or caught.value.field == field


class Endpoint:
    def connect(self, target):
        self.target = target
        quick = [("grpc.initial_reconnect_backoff_ms", 100)]
        self.client = Client(target, resume_attempts=0, options=quick)
        self.channel = grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)])
        self.stub = GenerationServiceStub(self.channel)

    def is_ready(self):
        with suppress(TokenwireError):
            return self.client.health()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.channel.close()
        self.stop()


class ServerProcess(Endpoint):
    """A `tokenwire serve` process that is ready for calls."""

    def __init__(self, *arguments, env=None, command=TOKENWIRE, listen="127.0.0.1:0", cwd=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [
                    *command,
                    "serve",
                    *map(str, arguments),
                    *(["--listen", listen] if listen else []),
                ],
                env={**os.environ, **(env or {})},
                cwd=cwd,
                stdout=log,
                stderr=log,
            )
        try:
            self.connect(self.wait_for_log(r"serving .* on ([^\s,\"]+)", START_TIMEOUT)[1])
        except BaseException:
            self.stop()
            raise

    @property
    def log(self):
        return self._log.read_text()

    @property
    def url(self):
        """Give the first address of a server that was started with `--http-listen`."""
        return self.wait_for_log(r"HTTP on ([^\s,\"]+)")[1]

    def wait_for_log(self, pattern, timeout=TIMEOUT):
        def found():
            return re.search(pattern, self.log)

        eventually(lambda: found() or self.process.poll() is not None, timeout)
        # The last lines of a server that crashed reach the log a moment after its exit.
        with suppress(AssertionError):
            return eventually(found, timeout=5)
        raise AssertionError(f"the server exited:\n{self.log}")

    def metrics(self):
        """Scrape the metrics of a server that was started with `--metrics-listen`."""
        return Scrape(self.wait_for_log(r"metrics on (\S+/metrics)")[1])

    def logged(self, request_id):
        """Return the fields of a request's log line."""
        line = self.wait_for_log(f'request id="{request_id}" (.*)\n')[1]
        return dict(pair.split("=") for pair in line.split())

    def stop(self):
        # pytest shows this if the test has failed.
        print(f"{self.process!r} logged:\n{self.log[-2000:]}")
        self.process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(3)
            self.process.terminate()  # A test may have left a stream open.
            self.process.wait(30)
        finally:
            self.process.kill()
            self._folder.cleanup()


class ServerThread(Endpoint):
    """The whole server around a backend that the test can reach into."""

    def __init__(self, backend, *, wait=True, listen=(), **settings):
        self._folder = tempfile.TemporaryDirectory()
        address = f"unix:{self._folder.name}/socket"
        settings = Settings.from_flags(model="scripted", listen=(*listen, address), **settings)
        for first in settings.http_listen[:1]:
            self.url = first if first.startswith("unix:") else f"http://{first}"
        self.server = Server(settings, lambda: ("scripted", backend))
        self.exit_status = Future()
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, args=[backend], daemon=True)
        self._thread.start()
        eventually(lambda: Path(self._folder.name, "socket").exists() or self.exit_status.done())
        self.connect(address)
        if wait:
            eventually(lambda: self.is_ready() or self.exit_status.done())

    def _run(self, backend):
        try:
            self.exit_status.set_result(self.loop.run_until_complete(self.server.run()))
        except BaseException as error:
            self.exit_status.set_exception(error)
        # A second signal leaves the engine to the end of the process, but this one goes on to load
        # other models. A frozen engine is not waited for.
        if self.server.telemetry.totals.slots:  # It has loaded.
            with suppress(TimeoutError):
                self.loop.run_until_complete(asyncio.wait_for(backend.close(), 1))

    def wait_for_load(self, running, waiting=0):
        totals = self.server.telemetry.totals
        eventually(lambda: (totals.running, totals.waiting) == (running, waiting))

    def signal(self):
        """Do what SIGTERM does."""
        self.loop.call_soon_threadsafe(self.server.stop)

    def stop(self):
        self.signal()
        self.signal()
        self.exit_status.result(TIMEOUT)
        self._folder.cleanup()
