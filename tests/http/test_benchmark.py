"""The benchmarks' server without a model and their bare clients still fit the server."""

import asyncio

import pytest

from benchmarks import servers
from benchmarks.calls import Request, Response
from benchmarks.feature_calls import generation, milliseconds
from benchmarks.wire import HOST, connect
from tools.ports import free_port


def test_the_server_without_a_model_answers_both_bare_clients(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    port, request = free_port(), Request(prompt=[1, 2, 3], tokens=7)

    async def call_both():
        launch = servers.tokenwire(0, "--http-listen", f"{HOST}:{port}", command=servers.NO_MODEL)
        async with launch as server, connect(port) as connection:
            return [
                await Response().read(stream, request)
                for stream in (server.stream, lambda each: servers.over_http(connection, each))
            ]

    assert [len(response.ids) for response in asyncio.run(call_both())] == [7, 7]


def test_a_timed_call_may_pass_the_first_window_of_http2_and_must_be_answered(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    port = free_port()
    large, refused = generation([20_000] * 30_000, 3, n=2), generation([10**6], 3)

    async def call():
        launch = servers.tokenwire(0, "--http-listen", f"{HOST}:{port}", command=servers.NO_MODEL)
        async with launch as server:
            assert await milliseconds(server.port, large, over_http=False)
            assert await milliseconds(port, large, over_http=True)
            with pytest.raises(RuntimeError, match=r"whole answers: \[0\]"):
                await milliseconds(server.port, refused, over_http=False)

    asyncio.run(call())
