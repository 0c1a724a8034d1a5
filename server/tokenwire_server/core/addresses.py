"""`HOST:PORT` as an operator writes it."""

import socket
from ipaddress import ip_address
from typing import Any

from tokenwire_server.core.errors import StartupError


def resolve(flag: str, address: str) -> list[tuple[socket.AddressFamily, Any]]:
    """Return each address of the host, or raise `OSError` if its name is not known."""
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and int(port) < 2**16):
        raise StartupError(f"{flag} {address}: expected HOST:PORT or unix:PATH")
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    return [(family, endpoint) for family, _, _, _, endpoint in found]


def open_port(family: socket.AddressFamily, endpoint: Any) -> socket.socket:
    """Listen on one address. As in gRPC, `[::]` takes IPv4 callers too."""
    both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
    return socket.create_server(endpoint, family=family, dualstack_ipv6=both)


def is_loopback(flag: str, address: str) -> bool:
    return all(ip_address(endpoint[0]).is_loopback for _, endpoint in resolve(flag, address))
