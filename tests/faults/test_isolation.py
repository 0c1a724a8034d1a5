"""Cancellation and failures, with the engine stepped by hand so that nothing depends on timing."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.servers import TIMEOUT, eventually, refused
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends import EngineDead


@pytest.fixture
def ended(caplog):
    """Give a function that waits until the server has logged the end of a request."""
    caplog.set_level(logging.INFO)
    return lambda request_id: eventually(lambda: f'id="{request_id}"' in caplog.text)


def start(server, request_id, prompt_tokens=1, timeout=None):
    request = pb.GenerateRequest(tokens={"ids": [300] * prompt_tokens}, request_id=request_id)
    return server.stub.Generate(request, timeout=timeout)


@pytest.mark.parametrize("by", ["cancel", "deadline"])
@pytest.mark.parametrize("prompt_tokens", [1, 1000], ids=["decode", "prefill"])
def test_work_stops_within_one_step(scripted, ended, prompt_tokens, by):
    model, server = scripted(slots=1)
    runner = model.runner
    runner.pause()
    call = start(server, "doomed", prompt_tokens, timeout=1 if by == "deadline" else None)
    runner.allow_step()
    assert runner.blocked.wait(TIMEOUT)
    if by == "cancel":
        call.cancel()
    ended("doomed")
    server.client.get_model()  # The event loop has gone round, so the engine has been told.
    runner.resume()
    assert server.client.complete(tokens=[7], max_tokens=1).text == "a"
    assert [batch[0].token_ids for batch in runner.batches[2:]] == [[7]]


@pytest.mark.parametrize("by", ["cancel", "deadline"])
def test_a_request_that_ends_in_the_queue_never_runs(scripted, ended, by):
    model, server = scripted(slots=1)
    model.runner.pause()
    running = start(server, "running")
    assert model.runner.blocked.wait(TIMEOUT)
    queued = start(server, "queued", prompt_tokens=5, timeout=0.3 if by == "deadline" else None)
    if by == "cancel":
        server.wait_for_load(running=1, waiting=1)
        queued.cancel()
    ended("queued")
    running.cancel()
    ended("running")
    model.runner.resume()
    server.client.complete("Next", max_tokens=1)
    assert all(len(batch[0].token_ids) == 1 for batch in model.runner.batches)


def test_nothing_is_sent_before_the_first_token(scripted):
    model, server = scripted()
    model.runner.pause()
    call = server.stub.Generate(pb.GenerateRequest(prompt="Hi", output={"echo": True}))
    assert model.runner.blocked.wait(TIMEOUT)
    with ThreadPoolExecutor(1) as pool:
        headers = pool.submit(call.initial_metadata)
        server.client.get_model()
        assert not headers.done()
        model.runner.allow_step()
        assert next(call).text == "Hia"
    call.cancel()


def test_a_stalled_reader_holds_up_nobody_and_loses_nothing(scripted, sentence_piece):
    model, server = scripted(sentence_piece, slots=1, context_length=8192)
    # A window this small makes the server's writes block almost at once.
    window = [("grpc.http2.lookahead_bytes", 256), ("grpc.http2.bdp_probe", 0)]
    with grpc.insecure_channel(server.target, window) as channel:
        request = pb.GenerateRequest(prompt="Go", stopping={"max_tokens": 5000})
        stalled = type(server.stub)(channel).Generate(request)
        first = next(stalled)
        # There is one slot, so this is served only once the engine has finished the other answer.
        assert server.client.complete("Next", max_tokens=3).usage.completion_tokens == 3
        chunks = [first, *stalled]
    assert [token for chunk in chunks for token in chunk.token_ids] == [model.filler] * 5000
    assert "".join(chunk.text for chunk in chunks) == " a" * 5000
    assert len(chunks) < 2500


@pytest.mark.parametrize("fault", [RuntimeError("secret detail"), None], ids=["raises", "NaN"])
def test_one_failing_job_fails_alone(scripted, caplog, fault):
    model, server = scripted()
    model.script("Bad", "one two", fault)
    expected = model.script("Good", " ".join(map(str, range(100))), 2)
    model.runner.pause()
    good = server.stub.Generate(pb.GenerateRequest(prompt="Good"))
    received = []
    with ThreadPoolExecutor(1) as pool:
        bad = pool.submit(lambda: received.extend(server.client.generate("Bad")))
        eventually(lambda: model.backend.open_jobs == 2)
        model.runner.resume()
        with refused("INTERNAL", "JOB_FAILED") as caught:
            bad.result()
    assert "".join(chunk.text for chunk in received) == "one two"
    assert not any(chunk.finish_reason for chunk in received)
    assert "secret" not in caught.value.message + caplog.text
    assert "Traceback" in caplog.text
    assert [token for chunk in good for token in chunk.token_ids] == expected
    assert max(map(len, model.runner.batches)) == 2


def test_a_dead_engine_fails_open_streams_and_the_process(scripted):
    model, server = scripted(context_length=2**20)
    model.script("Fatal", EngineDead("the device is gone"))
    bystander = server.client.generate("Go")
    next(bystander)
    with refused("UNAVAILABLE", "ENGINE_DEAD"):
        server.client.complete("Fatal")
    with refused("UNAVAILABLE", "ENGINE_DEAD"):
        list(bystander)
    assert server.exit_status.result(TIMEOUT) == 1


def test_slow_tokenizing_holds_up_neither_health_nor_other_calls(scripted, byte_level):
    entered, release = threading.Event(), threading.Event()

    class SlowOnLargeTexts:
        vocabulary = byte_level.vocabulary

        def encode(self, text):
            if len(text) < 100:
                return byte_level.encode(text)
            entered.set()
            assert release.wait(TIMEOUT)
            return [300] * len(text)

    _, server = scripted(SlowOnLargeTexts(), context_length=2**17)
    with ThreadPoolExecutor(8) as pool:
        large = [pool.submit(server.client.complete, "word " * 40_000) for _ in range(8)]
        assert entered.wait(TIMEOUT)
        assert server.client.health()
        assert server.client.complete("Hi", max_tokens=3).text == "aaa"
        release.set()
        for call in large:
            with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG"):
                call.result()


def test_a_hopeless_prompt_is_refused_without_tokenizing(scripted):
    _, server = scripted()
    with refused("INVALID_ARGUMENT", "PROMPT_TOO_LONG", "prompt") as caught:
        server.client.complete("word " * 600_000)
    assert "at least" in caught.value.message
