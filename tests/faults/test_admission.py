"""Overload, the queue and silent calls, with the engine stepped by hand."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

from tests.support.servers import TIMEOUT, eventually, refused, text_of, tokens_of
from tokenwire import Client
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_server.core import limits
from tokenwire_server.service import stream


@pytest.fixture
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(stream, "HEARTBEAT_SECONDS", 0.05)


def start(server, token=300, length=1, **fields):
    request = pb.GenerateRequest(tokens={"ids": [token] * length}, stopping={"max_tokens": 2})
    request.MergeFrom(pb.GenerateRequest(**fields))
    return server.stub.Generate(request)


def test_the_next_after_a_full_queue_is_refused_before_any_header(scripted):
    model, server = scripted(slots=2, settings={"max_queue": 3})
    model.runner.pause()
    calls = [start(server) for _ in range(5)]
    server.wait_for_load(running=2, waiting=3)

    extra = start(server)
    assert extra.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert not extra.initial_metadata()
    trailers = dict(extra.trailing_metadata())
    retry = error_details_pb2.RetryInfo()
    for detail in status_pb2.Status.FromString(trailers["grpc-status-details-bin"]).details:
        detail.Unpack(retry)
    assert trailers["tokenwire-error"] == "QUEUE_FULL"
    assert int(trailers["grpc-retry-pushback-ms"]) == retry.retry_delay.ToMilliseconds() > 0

    assert server.client.health()
    assert server.client.get_model().limits.max_queue == 3
    model.runner.resume()
    assert [text_of(call) for call in calls] == ["aa"] * 5


@pytest.mark.parametrize(
    ("slots", "given", "queue"), [(1, None, 64), (16, None, 64), (32, None, 128), (32, 0, 0)]
)
def test_the_queue_follows_the_slots_unless_it_is_set(scripted, slots, given, queue):
    _, server = scripted(slots=slots, settings={"max_queue": given})
    assert server.client.get_model().limits.max_queue == queue


def test_waves_above_the_limit_never_run_more_than_it(scripted):
    model, server = scripted(slots=3, settings={"max_queue": 5})
    for _ in range(10):
        model.runner.pause()
        calls = [start(server) for _ in range(30)]
        eventually(lambda calls=calls: sum(call.done() for call in calls) == 22)
        assert model.backend.open_jobs == 3
        assert server.client.health()
        model.runner.resume()
        answers = [text_of(call) for call in calls if not call.done() or call.code().name == "OK"]
        assert answers == ["aa"] * 8
        server.wait_for_load(running=0)


def test_priority_orders_the_queue(scripted):
    model, server = scripted(slots=1)
    model.runner.pause()
    calls = []
    for token, priority in enumerate((0, 0, -1, 0, 5, 1, 5), 300):
        calls.append(start(server, token, priority=priority))
        server.wait_for_load(running=1, waiting=len(calls) - 1)
    model.runner.resume()
    assert all(map(text_of, calls))
    order = [batch[0].token_ids[0] - 300 for batch in model.runner.batches if not batch[0].start]
    assert order == [0, 4, 6, 5, 1, 3, 2]


def test_heartbeats_tell_the_place_in_the_queue_and_then_the_prefill(scripted, quick_heartbeats):
    model, server = scripted(slots=1, batch_tokens=64)
    model.runner.pause()
    ahead = []
    for waiting in range(2):
        ahead.append(start(server))
        server.wait_for_load(running=1, waiting=waiting)
    call = start(server, length=200, output={"echo": True})
    beats = [next(call)]

    def until(**progress):
        while beats[-1].progress != pb.Progress(**progress):
            beats.append(next(call))

    until(queue_position=2)
    ahead[1].cancel()
    until(queue_position=1)
    ahead[0].cancel()
    until(queue_position=0)
    model.runner.allow_step()  # The first call had already begun this step.
    for prefilled in (64, 128, 192):
        model.runner.allow_step()
        until(prefilled_tokens=prefilled)
    assert all(beat.HasField("progress") and beat.usage.prompt_tokens == 200 for beat in beats)
    assert (text_of(beats), tokens_of(beats)) == ("", [])
    model.runner.resume()
    chunks = [*beats, *call]
    assert text_of(chunks) == server.client.detokenize([300] * 200) + "aa"
    assert [chunk.HasField("start") for chunk in chunks] == [True] + [False] * (len(chunks) - 1)


def test_a_heartbeat_does_not_flush_a_chunk_that_is_too_small(scripted, quick_heartbeats):
    model, server = scripted()
    model.runner.pause()
    call = start(server, output={"min_chunk_tokens": 2})
    model.runner.allow_step()
    while not (beat := next(call)).progress.prefilled_tokens:
        pass
    assert not beat.token_ids
    model.runner.resume()
    assert [chunk.text for chunk in call if not chunk.HasField("progress")] == ["aa"]


def test_pings_through_a_silent_call_bring_no_goaway(scripted):
    model, server = scripted()
    model.runner.pause()
    # gRPC's default sends a client away at its third ping in 5 minutes.
    options = [("grpc.keepalive_time_ms", 1000), ("grpc.enable_retries", 0)]
    with Client(server.target, options=options) as client, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(client.complete, "Hi", max_tokens=1)
        time.sleep(5.5)
        model.runner.resume()
        assert answer.result().text == "a"


def test_a_reader_that_stalls_for_good_gets_a_status_and_can_resume(scripted, caplog):
    caplog.set_level("INFO")
    model, server = scripted(slots=1, context_length=2**20, settings={"stall_seconds": 1})
    window = [("grpc.http2.lookahead_bytes", 256), ("grpc.http2.bdp_probe", 0)]
    chunks = []
    with Client(server.target, options=window) as client:
        answer = client.generate("Go")
        chunks.append(next(answer))
        eventually(lambda: "reason=READER_STALLED" in caplog.text)
        server.wait_for_load(running=0)
        with refused("ABORTED", "READER_STALLED"):
            chunks.extend(answer)
    held = {"resume_token": chunks[0].start.resume_token, "token_ids": tokens_of(chunks)}
    rest = next(server.client.generate("Go", resume=held))
    assert rest.usage.completion_tokens == len(tokens_of([*chunks, rest]))
    assert rest.token_ids[0] == model.filler


def test_requests_that_wait_to_be_tokenized_are_bounded_too(scripted, byte_level, monkeypatch):
    monkeypatch.setattr(limits, "BACKLOG_BYTES", 2**20)
    entered, release = threading.Event(), threading.Event()

    class Slow:
        vocabulary = byte_level.vocabulary

        def encode(self, text):
            if len(text) > 100:
                entered.set()
                assert release.wait(TIMEOUT)
            return [300]

    _, server = scripted(Slow())
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(server.client.tokenize, "a" * 2**20)
        assert entered.wait(TIMEOUT)
        with refused("RESOURCE_EXHAUSTED", "QUEUE_FULL"):
            server.client.tokenize("a" * 2**20)
        assert server.client.tokenize("small").token_ids == [300]
        release.set()
        assert first.result().token_ids == [300]
