"""Loopback ports for programs that must be told their address before they start."""

import socket


def free_port() -> int:
    """Return a port that the system will give to no one else for about a minute.

    The side that closes a connection first leaves its port in TIME_WAIT. A bind to port 0 then
    passes over it, in any process, while a server that names it and sets SO_REUSEADDR gets it.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        with socket.create_connection(address):
            listener.accept()[0].close()
    return int(address[1])
