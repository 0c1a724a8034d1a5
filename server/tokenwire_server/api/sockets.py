"""The rules of a listening socket, whichever API it serves."""

import errno
import os
import re
import resource
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tokenwire_server.core.addresses import resolve
from tokenwire_server.core.errors import StartupError
from tokenwire_server.settings import Settings

_MAX_OPEN_FILES = 65_536
# Grammar workers, hooks, the engine and the files of tokens and certificates need these.
_RESERVED_SHARE, _MIN_RESERVED_FILES = 1 / 4, 512
_MAX_METRICS_CONNECTIONS = 128


class ConnectionLimits(NamedTuple):
    api: int  # This holds for each gRPC socket, and for all of --http-listen together.
    metrics: int


def max_connections(settings: Settings) -> ConnectionLimits:
    """Divide the process's open files among its listeners, less a reserve for its own needs."""
    files = _raise_file_limit()
    free = files - min(max(int(files * _RESERVED_SHARE), _MIN_RESERVED_FILES), files // 2)
    metrics = min(_MAX_METRICS_CONNECTIONS, free // 8) if settings.metrics_listen else 0
    listeners = int(bool(settings.http_listen))
    for address in settings.listen:  # gRPC counts the connections of each socket apart.
        with opening("--listen", address):
            listeners += address.startswith("unix:") or len(set(resolve("--listen", address)))
    return ConnectionLimits((free - metrics) // listeners, metrics)


def _raise_file_limit() -> int:
    """The usual soft limit of 1,024 open files is fewer than the callers that one GPU serves."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(_MAX_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (ValueError, OSError):  # macOS may refuse a value below its own hard limit.
            return soft
    return wanted


@contextmanager
def opening(flag: str, address: str) -> Iterator[None]:
    """Report a failure to listen with its cause."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot listen on {address}: {cause}; change {flag}") from error


def socket_mode(settings: Settings) -> int:
    if not re.fullmatch("0?[0-7]{3}", settings.socket_mode):
        raise StartupError(f"--socket-mode {settings.socket_mode}: expected octal, such as 660")
    return int(settings.socket_mode, 8)


@contextmanager
def socket_file(address: str, mode: int) -> Iterator[str]:
    """Give the path of `unix:PATH` for the block to bind, in place of any stale socket.

    The socket is private from its first moment, and opens up only to `mode`.
    """
    path = address.removeprefix("unix:").removeprefix("//")
    umask = os.umask(0o077)
    try:
        _clear(path)
        yield path
    finally:
        os.umask(umask)
    os.chmod(path, mode)


def _clear(path: str) -> None:
    """gRPC would replace a socket file even while a live server is behind it, and gives no cause
    when it cannot bind."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if not os.path.lexists(path):
            probe.bind(path)
        elif not stat.S_ISSOCK(os.stat(path).st_mode):
            raise OSError("a file that is not a socket is there")
        elif probe.connect_ex(path) != errno.ECONNREFUSED:
            raise OSError("another server is listening there")
    os.unlink(path)
