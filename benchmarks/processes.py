"""Start a server's process on loopback, wait until it is ready, and read its peak memory."""

import asyncio
import re
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tokenwire import TokenwireError

_START_SECONDS, _STOP_SECONDS = 900, 10


@dataclass(frozen=True)
class Process:
    pid: int
    ready_seconds: float
    startup_log: str

    def peak_bytes(self) -> int:
        """Add up the peak resident memory of the process and its children, loading included."""
        process = psutil.Process(self.pid)
        return sum(map(_peak_bytes, [process, *process.children(recursive=True)]))


@asynccontextmanager
async def running(
    command: Iterable[object], is_ready: Callable[[], Awaitable[bool]]
) -> AsyncIterator[Process]:
    arguments, start = list(map(str, command)), time.perf_counter()
    with (
        tempfile.NamedTemporaryFile("ab") as log,
        subprocess.Popen(arguments, stdout=log, stderr=log) as process,
    ):
        try:
            while process.poll() is None and time.perf_counter() - start < _START_SECONDS:
                with suppress(OSError, TokenwireError):
                    if await is_ready():
                        break
                await asyncio.sleep(0.05)
            else:
                raise RuntimeError("the server did not start")
            yield Process(process.pid, time.perf_counter() - start, _tail(log.name))
        except Exception as error:
            error.add_note(f"The log of {' '.join(arguments)} ends:\n{_tail(log.name)}")
            raise
        finally:
            process.terminate()
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


def _tail(path: str) -> str:
    return Path(path).read_text(errors="replace")[-2000:].strip()


def _peak_bytes(process: psutil.Process) -> int:
    """Read the high-water mark, or the present size where the system keeps no such mark."""
    with suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            return int(peak[1]) * 1024
    return process.memory_info().rss
