"""Record each address that this process asks for, and refuse all but the server's.

Python imports this as it starts, so it also holds in a tool's worker processes. It sees only what
goes through the `socket` module.
"""

import os
import socket
import sys

_SERVER, _LOG = os.environ["GUARD_SERVER"], os.environ["GUARD_LOG"]
_SENDS = ("socket.connect", "socket.sendto", "socket.sendmsg")


def _destination(event, arguments):
    if event in _SENDS:
        sender, address = arguments
        # Workers talk over Unix sockets, and a connected socket gives no address.
        return None if sender.family == socket.AF_UNIX else address
    if event == "socket.getaddrinfo":
        return arguments
    if event == "socket.getnameinfo":
        return arguments[0]
    if event in ("socket.gethostbyname", "socket.gethostbyaddr"):
        return arguments[0], None
    return None


def _record(line):
    with open(_LOG, "a") as log:
        log.write(f"{line}\n")


def _guard(event, arguments):
    if destination := _destination(event, arguments):
        host, port, *_ = destination
        address = f"{host.decode() if isinstance(host, bytes) else host}:{port}"
        # A tool may swallow the error, so the log is what the tests go by.
        _record(address)
        if address != _SERVER:
            raise PermissionError(f"{address} is not the server under test")


sys.addaudithook(_guard)
_record("guarded")
