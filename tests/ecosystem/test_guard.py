"""The guard that the other tests rely on stops a stray call, even one that a tool hides."""

import select
import socket

import pytest

from tests.ecosystem.guarded import run_tool

CONNECT = "import socket; socket.socket().connect(('127.0.0.1', {port}))"
STRAYS = {
    "connection": CONNECT,
    "lookup": "import socket; socket.getaddrinfo('127.0.0.1', {port})",
    "asyncio": "import asyncio; asyncio.run(asyncio.open_connection('127.0.0.1', {port}))",
    "child": f"import subprocess, sys; subprocess.run([sys.executable, '-c', {CONNECT!r}])",
}


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def was_reached(listener):
    return bool(select.select([listener], [], [], 0)[0])


def test_the_server_can_be_reached(listener, tmp_path):
    port = listener.getsockname()[1]
    run_tool(tmp_path, f"http://127.0.0.1:{port}", "-c", CONNECT.format(port=port))
    assert was_reached(listener)


@pytest.mark.parametrize("stray", STRAYS.values(), ids=STRAYS)
def test_any_other_address_is_blocked_and_reported(stray, listener, tmp_path):
    port = listener.getsockname()[1]
    hidden = f"try: {stray.format(port=port)}\nexcept OSError: pass"
    with pytest.raises(AssertionError, match=rf"tried to reach 127\.0\.0\.1:{port}"):
        run_tool(tmp_path, None, "-c", hidden)
    assert not was_reached(listener)
