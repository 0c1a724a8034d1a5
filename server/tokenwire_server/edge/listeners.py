"""Open the listening sockets, without ever taking one from another server."""

import errno
import os
import socket
import stat
from collections.abc import Iterable

import grpc

from tokenwire_server.errors import StartupError
from tokenwire_server.request import limits


def new_server() -> grpc.aio.Server:
    return grpc.aio.server(
        options=[
            # By default a second server would share the port in silence, and get half the calls.
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", limits.REQUEST_BYTES),
        ]
    )


def listen(server: grpc.aio.Server, addresses: Iterable[str]) -> list[str]:
    """Returns the addresses as bound, which tells what port 0 became."""
    bound = []
    for address in addresses:
        try:
            if address.startswith("unix:"):
                _check_socket_file(address.removeprefix("unix:").removeprefix("//"))
                server.add_insecure_port(address)
                bound.append(address)
            else:
                host = _check_port(address)
                bound.append(f"{host}:{server.add_insecure_port(address)}")
        except (OSError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise StartupError(f"cannot listen on {address}: {cause}; change --listen") from error
    return bound


def _check_port(address: str) -> str:
    """Returns the host. gRPC gives no cause when it cannot bind, and is content with one of a
    name's addresses, so each is tried here first."""
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and int(port) < 2**16):
        raise StartupError(f"--listen {address}: expected HOST:PORT or unix:PATH")
    candidates = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    failures = []
    for family, kind, _, _, endpoint in candidates:
        try:
            with socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(endpoint)
        except OSError as error:
            failures.append(error)
    for failure in failures:
        if failure.errno == errno.EADDRINUSE or len(failures) == len(candidates):
            raise failure
    return host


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
