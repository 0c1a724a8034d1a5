"""How an image's encoder shares the engine thread, and when it runs at all."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.support.pictures import asking, png
from tests.support.reference import user
from tests.support.servers import TIMEOUT, eventually
from tests.support.vision_reference import assert_own_answer
from tests.vision.conftest import GREEDY, serving
from tokenwire import TokenwireError

CHAT = asking(png(0), "What is this?")


@pytest.fixture(params=["transformers", "llama-cpp"])
def watched(request, engines, tiny):
    """Give a server whose encoder counts its runs, and stays inside its tower while it is held."""
    engines.require(backend := request.param)
    arguments, reference = tiny("idefics3", backend)

    @contextmanager
    def start(**options):
        with serving(backend, *arguments, **options) as server:
            state = SimpleNamespace(server=server, client=server.client, reference=reference)
            state.runs, state.ended, state.held, state.inside = 0, 0, False, threading.Event()
            encoder = server.backend.facts.vision
            encode = encoder.encode

            def watched_encode(prepared, pause):
                pauses = iter(range(5))

                def stay():
                    pause()
                    while state.held and next(pauses, None) is None:
                        state.inside.set()
                        pause()
                    next(pauses, None)

                state.runs += 1
                try:
                    return encode(prepared, stay)
                finally:
                    state.ended += 1

            encoder.encode = watched_encode
            yield state

    return start


def test_streams_go_on_while_an_image_is_encoded(watched):
    with watched() as state, ThreadPoolExecutor() as pool:
        state.held = True
        with_image = pool.submit(state.client.complete, messages=CHAT, **GREEDY)
        assert state.inside.wait(TIMEOUT)
        meanwhile = state.client.complete(messages=user("Hello"), **GREEDY)
        state.held = False
        assert_own_answer(state.reference, user("Hello"), meanwhile)
        assert_own_answer(state.reference, CHAT, with_image.result())


def test_an_encoding_ends_with_its_caller_and_another_caller_takes_over(watched):
    with watched() as state, ThreadPoolExecutor() as pool:
        state.held = True
        impatient = pool.submit(state.client.complete, messages=CHAT, timeout=1)
        assert state.inside.wait(TIMEOUT)
        patient = pool.submit(state.client.complete, messages=CHAT, **GREEDY)
        assert impatient.exception().code.name == "DEADLINE_EXCEEDED"
        eventually(lambda: (state.runs, state.ended) == (2, 1))
        state.held = False
        assert_own_answer(state.reference, CHAT, patient.result())


def test_a_server_stops_in_the_middle_of_an_encoding(watched):
    with ThreadPoolExecutor() as pool, watched() as state:
        state.held = True
        call = pool.submit(state.client.complete, messages=CHAT, timeout=3)
        assert state.inside.wait(TIMEOUT)
        state.server.signal()
        state.server.signal()
        assert state.server.exit_status.result(TIMEOUT) == 0
        assert isinstance(call.exception(), TokenwireError)
    eventually(lambda: state.ended == 1)  # The server does not wait for the engine thread.


@pytest.mark.parametrize(("no_prefix_cache", "runs"), [(False, 3), (True, 6)])
def test_an_image_is_encoded_once_for_each_salt(watched, no_prefix_cache, runs):
    with watched(no_prefix_cache=no_prefix_cache) as state:
        state.client.tokenize(messages=asking(png(9)))
        state.client.complete(messages=CHAT, n=2, **GREEDY)
        state.client.complete(messages=asking("Again ", png(0), png(1)), **GREEDY)
        state.client.complete(messages=CHAT, **GREEDY)
        state.client.complete(messages=CHAT, cache_salt="another tenant", **GREEDY)
        assert state.runs == runs
        eventually(lambda: state.server.server.telemetry.totals.engine.encoded_images == runs)
