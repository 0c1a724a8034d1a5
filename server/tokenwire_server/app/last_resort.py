"""End the process if native code freezes while it holds the GIL, which stops the watchdog too.

`faulthandler` has a thread that needs no GIL, and that prints every stack and exits with 1 when
its timer runs out. That timer cannot tell a pause from a freeze. So the thread prints to a pipe
that is already full, where it waits until a guard process finds a freeze and reads the pipe.
"""

import faulthandler
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

_STDIN, _STDERR = 0, 2
_TICK_SECONDS = 0.5
_PAUSED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class LastResort:
    """Once there is one, the process must end by `os._exit`, or it waits for that thread."""

    def __init__(self, seconds: float) -> None:
        # The reading end stays open here too, so that a guard's death does not release the thread.
        stacks, gate = os.pipe()
        _fill(gate)
        heartbeats, self._heartbeats = os.pipe()
        os.set_blocking(self._heartbeats, False)
        self._guard = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *map(str, (os.getpid(), stacks, seconds))],
            stdin=heartbeats,
            stdout=subprocess.DEVNULL,
            pass_fds=[stacks],
            start_new_session=True,
        )
        os.close(heartbeats)
        faulthandler.dump_traceback_later(seconds, exit=True, file=gate)

    def postpone(self) -> None:
        with suppress(OSError):  # The server can do without a guard that has stopped or died.
            os.write(self._heartbeats, b".")


def _fill(pipe: int) -> None:
    os.set_blocking(pipe, False)
    for size in (select.PIPE_BUF, 1):
        with suppress(BlockingIOError):
            while True:
                os.write(pipe, bytes(size))
    os.set_blocking(pipe, True)


def _freezes(server: psutil.Process, seconds: float) -> bool:
    """Wait until the server has run for `seconds` with no heartbeat, or has ended."""
    # Ticks are counted, so that a pause which takes in this process too counts as one.
    silence = 0.0
    while silence < seconds:
        if select.select([_STDIN], (), (), _TICK_SECONDS)[0]:
            if not os.read(_STDIN, select.PIPE_BUF):
                return False
            silence = 0
        elif server.status() not in _PAUSED:
            silence += _TICK_SECONDS
    return True


def _guard(pid: int, stacks: int, seconds: float) -> None:
    # A service manager signals all of a service's processes, and a drain can freeze too.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, signal.SIG_IGN)
    with suppress(psutil.NoSuchProcess):
        if _freezes(psutil.Process(pid), seconds):
            while data := os.read(stacks, 2**20):
                os.write(_STDERR, data.lstrip(b"\0"))


if __name__ == "__main__":
    _guard(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
