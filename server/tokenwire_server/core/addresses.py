"""`HOST:PORT` as an operator writes it."""

import socket
from ipaddress import ip_address
from typing import Any

from tokenwire_server.core.errors import StartupError


def resolve(flag: str, address: str) -> list[tuple[socket.AddressFamily, Any]]:
    """Return each address of the host, or raise `OSError` if its name is not known."""
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and int(port) < 2**16):
        forms = "HOST:PORT or unix:PATH" if flag == "--listen" else "HOST:PORT"
        raise StartupError(f"{flag} {address}: expected {forms}")
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    return [(family, endpoint) for family, _, _, _, endpoint in found]


def is_loopback(flag: str, address: str) -> bool:
    return all(ip_address(endpoint[0]).is_loopback for _, endpoint in resolve(flag, address))
