"""Open the gRPC server's sockets, without ever taking one from another server."""

import errno
import socket
from collections.abc import Callable

import grpc

from tokenwire_server.api import sockets
from tokenwire_server.core.addresses import resolve
from tokenwire_server.settings import Settings


def listen(
    server: grpc.aio.Server, settings: Settings, tls: Callable[[], grpc.ServerCredentials] | None
) -> list[str]:
    """Return the addresses as bound, which tells what port 0 became."""
    mode, bound = sockets.socket_mode(settings), []
    for address in settings.listen:
        with sockets.opening("--listen", address):
            if address.startswith("unix:"):
                with sockets.socket_file(address, mode):
                    server.add_insecure_port(address)
                bound.append(address)
                continue
            _check_port(address)
            port = (
                server.add_secure_port(address, tls()) if tls else server.add_insecure_port(address)
            )
            bound.append(f"{address.rpartition(':')[0]}:{port}")
    return bound


def _check_port(address: str) -> None:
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
