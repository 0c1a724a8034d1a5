"""Open the listening sockets, without ever taking one from another server."""

import errno
import logging
import os
import re
import resource
import socket
import stat
from collections.abc import Callable
from contextlib import suppress

import grpc

from tokenwire_server.core.addresses import is_loopback, resolve
from tokenwire_server.core.errors import StartupError
from tokenwire_server.settings import Settings

log = logging.getLogger(__name__)

_OPEN_FILES = 65_536


def listen(
    server: grpc.aio.Server, settings: Settings, tls: Callable[[], grpc.ServerCredentials] | None
) -> list[str]:
    """Return the addresses as bound, which tells what port 0 became."""
    if not re.fullmatch("0?[0-7]{3}", settings.socket_mode):
        raise StartupError(f"--socket-mode {settings.socket_mode}: expected octal, such as 660")
    _allow_many_connections()
    bound = []
    for address in settings.listen:
        try:
            if address.startswith("unix:"):
                _listen_on_file(server, address, int(settings.socket_mode, 8))
                bound.append(address)
                continue
            check_port(address)
            port = (
                server.add_secure_port(address, tls()) if tls else server.add_insecure_port(address)
            )
            bound.append(f"{address.rpartition(':')[0]}:{port}")
            if not (tls or settings.token_file or is_loopback("--listen", address)):
                hint = "set --tls-cert or --token-file, unless a mesh guards the port"
                log.warning("anyone who can reach %s can call this model; %s", bound[-1], hint)
        except (OSError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise StartupError(f"cannot listen on {address}: {cause}; change --listen") from error
    return bound


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files is fewer than the callers that one GPU serves."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        # macOS may refuse a value below its own hard limit.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _listen_on_file(server: grpc.aio.Server, address: str, mode: int) -> None:
    path = address.removeprefix("unix:").removeprefix("//")
    # The socket is private from its first moment, and opens up only to the mode that was asked for.
    umask = os.umask(0o077)
    try:
        _check_socket_file(path)
        server.add_insecure_port(address)
    finally:
        os.umask(umask)
    os.chmod(path, mode)


def check_port(address: str) -> None:
    """gRPC gives no cause when it cannot bind, and is content with one of a name's addresses, so
    each is tried here first."""
    candidates = resolve("--listen", address)
    failures = []
    for family, endpoint in candidates:
        try:
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(endpoint)
        except OSError as error:
            failures.append(error)
    for failure in failures:
        if failure.errno == errno.EADDRINUSE or len(failures) == len(candidates):
            raise failure


def _check_socket_file(path: str) -> None:
    """gRPC replaces a socket file that exists, even while a live server is behind it."""
    with socket.socket(socket.AF_UNIX) as probe:
        if not os.path.lexists(path):
            probe.bind(path)
            os.unlink(path)
        elif not stat.S_ISSOCK(os.stat(path).st_mode):
            raise OSError("a file that is not a socket is there")
        else:
            probe.setblocking(False)
            if probe.connect_ex(path) != errno.ECONNREFUSED:
                raise OSError("another server is listening there")
