"""The rules of a listening socket, whichever API it serves."""

import errno
import logging
import os
import re
import resource
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenwire_server.core.addresses import is_loopback
from tokenwire_server.core.errors import StartupError
from tokenwire_server.settings import Settings

log = logging.getLogger(__name__)

_OPEN_FILES = 65_536


def allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is fewer than the callers that one GPU serves."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        # macOS may refuse a value below its own hard limit.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@contextmanager
def opening(flag: str, address: str) -> Iterator[None]:
    """Report a failure to listen with its cause."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot listen on {address}: {cause}; change {flag}") from error


def warn_if_unguarded(flag: str, address: str, settings: Settings) -> None:
    if settings.allow_anonymous and not is_loopback(flag, address):
        log.info("anyone who can reach %s can call this model", address)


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
