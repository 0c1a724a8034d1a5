"""The server's side of a grammar worker: start it, call it, and hold it to its limits."""

import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from concurrent import futures
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, TypeAlias

import psutil

from tokenwire_backends.errors import ConstraintFailed
from tokenwire_backends.interface import Tokenizer
from tokenwire_backends.loading.host import usable_threads
from tokenwire_backends.runtime.cores import SlowWork
from tokenwire_server.constraints.limits import MEMORY_BYTES
from tokenwire_server.core.fair_share import FairSemaphore

# A call that has used this much CPU time is costly, and is paused until it has a permit.
_COSTLY_SECONDS = 0.02
_POLL_SECONDS = 0.01
_SHARE_OF_CORES = 1 / 4

# A reply is a result or a `ConstraintFailed`, and the CPU time so far.
_Reply: TypeAlias = tuple[Any, float]


class WorkerLost(ConstraintFailed):
    """The worker has crashed or outgrown its memory, which need not be this grammar's doing."""

    def __init__(self, message: str) -> None:
        super().__init__(message, limit_exceeded=True)


class ForkServer:
    """The source of workers for one tokenizer. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, end_ids: Sequence[int]) -> None:
        self._tokenizer, self._end_ids = tokenizer, end_ids
        self._pieces = list(tokenizer.vocabulary.pieces)
        self._special = tokenizer.vocabulary.special_ids.union(end_ids)
        plain = (item for item in enumerate(self._pieces) if item[0] not in self._special)
        self._of_byte = {piece[0]: token for token, piece in plain if len(piece) == 1}
        # Costly calls leave most cores to the engine. A mask never waits for a compilation.
        permits = max(int(usable_threads() * _SHARE_OF_CORES), 1)
        self.semaphores = dict.fromkeys(("compile", "load"), FairSemaphore(permits))
        self.semaphores |= dict.fromkeys(("advance", "validate"), FairSemaphore(permits))
        self._lock = threading.Lock()
        self._start()

    def fork(self) -> tuple[Connection, int]:
        """Return the connection to a new worker, and its process id."""
        with self._lock:
            with suppress(EOFError, ConnectionError):
                return self._fork()
            self._stop()
            self._start()
            return self._fork()

    def encode(self, text: bytes) -> list[int]:
        """Spell out forced text as the model would."""
        ids = self._tokenizer.encode_plain(text.decode(errors="replace"), after_special=True)
        if self._special.isdisjoint(ids) and b"".join(self._pieces[id_] for id_ in ids) == text:
            return ids
        # The tokenizer has normalised the text, and the constraint wants it as it is.
        return [self._of_byte[byte] for byte in text if byte in self._of_byte]

    def _fork(self) -> tuple[Connection, int]:
        ours, theirs = Pipe()
        with theirs:
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return ours, ours.recv()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pm", f"{__package__}.fork_server", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"},
                pass_fds=[theirs.fileno()],
                # Ctrl-C must not end the workers of a server that drains. With a session of their
                # own, Linux would give them as much CPU time as all of the server's threads.
                process_group=0,
            )
        self._stop = weakref.finalize(self, _hang_up, self._control, self._process)
        with Connection(os.dup(self._control.fileno())) as control:
            control.send((self._pieces, sorted(self._special), self._end_ids, self._of_byte))


def _hang_up(control: socket.socket, process: subprocess.Popen[bytes]) -> None:
    control.close()
    process.wait()


class Worker:
    """One worker process, for one thread to use."""

    def __init__(self, forks: ForkServer, tenant: str) -> None:
        self._forks, self._tenant, self._work = forks, tenant, SlowWork()
        self._connection, pid = forks.fork()
        self._process = psutil.Process(pid)
        self._bytes_at_start = self._anonymous_bytes()
        self.cpu_seconds = self._weighed_at = 0.0

    @property
    def grown_bytes(self) -> int:
        with suppress(psutil.Error):
            return self._anonymous_bytes() - self._bytes_at_start
        return 0

    def call(self, method: str, arguments: Sequence[Any], seconds: float, job: Future[Any]) -> Any:
        """Call a method of `Matchers` or `Validators`, or raise `TimeoutError` at that CPU time.

        A costly call ends when `job` is cancelled. A call that has not returned leaves the worker
        in the middle of its work.
        """
        try:
            self._connection.send((method, arguments))
            if not (reply := self._reply_within(_COSTLY_SECONDS, job)):
                self._process.suspend()
                with _holding(self._forks.semaphores[method], self._tenant, job):
                    self._work.start()
                    self._process.resume()
                    reply = self._reply_within(seconds, job)
        except (EOFError, OSError, psutil.Error) as error:
            if (
                isinstance(error, OSError)
                and error.errno
                and not isinstance(error, ConnectionError)
            ):
                raise  # The server itself lacks something, such as a free file.
            raise WorkerLost("it is nested more deeply than its worker can follow") from error
        finally:
            self._work.stop()
        if not reply:
            raise TimeoutError
        result, self.cpu_seconds = reply
        if self.cpu_seconds > self._weighed_at + _COSTLY_SECONDS:  # Quick calls add up too.
            self._weighed_at = self.cpu_seconds
            self._check_memory()
        if isinstance(result, ConstraintFailed):
            raise result
        return result

    def close(self) -> None:
        self._connection.close()
        with suppress(psutil.Error):
            self._process.kill()

    def _reply_within(self, seconds: float, job: Future[Any]) -> _Reply | None:
        """Encode the texts that the worker sends, until it replies or has used the CPU time."""
        while True:
            next_check = time.monotonic() + _POLL_SECONDS
            while (left := next_check - time.monotonic()) > 0 and self._connection.poll(left):
                message: bytes | _Reply = self._connection.recv()
                if isinstance(message, tuple):
                    return message
                self._connection.send(self._forks.encode(message))
            self._check_memory()
            spent = sum(self._process.cpu_times()[:2]) - self.cpu_seconds
            if job.cancelled() and spent > _COSTLY_SECONDS:
                raise CancelledError
            if spent > seconds:
                return None
            if rest := self._work.rest_seconds():
                self._process.suspend()
                time.sleep(rest)
                self._process.resume()

    def _check_memory(self) -> None:
        if self.grown_bytes > MEMORY_BYTES:
            raise WorkerLost(f"it takes more than the limit of {MEMORY_BYTES >> 20} MiB of memory")

    def _anonymous_bytes(self) -> int:
        memory = self._process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)  # Only Linux tells the mapped files apart.


@contextmanager
def _holding(semaphore: FairSemaphore, tenant: str, job: Future[Any]) -> Iterator[None]:
    permit = semaphore.request(tenant, time.monotonic())
    try:
        while futures.wait([permit], 5 * _POLL_SECONDS).not_done:
            if job.cancelled():
                raise CancelledError
        yield
    finally:
        semaphore.release(permit)
