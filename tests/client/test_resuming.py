"""The clients against a server that fails on cue."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.servers import refused, text_of
from tokenwire import AsyncClient, Client, _client, _retries
from tokenwire.v1 import generation_pb2 as pb

RESET = ("INTERNAL", "")
DEAD = ("UNAVAILABLE", "ENGINE_DEAD")
FULL = ("RESOURCE_EXHAUSTED", "QUEUE_FULL")
DRAINED = ("UNAVAILABLE", "SHUTTING_DOWN")
VERDICTS = {"ENGINE_DEAD": "once", "QUEUE_FULL": "safe", "SHUTTING_DOWN": "safe", "LOADING": "safe"}
START = {"resume_token": "T", "request_id": "made"}
HEAD = pb.GenerateResponse(start=START, text="a", token_ids=[1])
BEAT = pb.GenerateResponse(start=START, progress={"queue_position": 1})
MORE = pb.GenerateResponse(start=START, text="b", token_ids=[2])
LAST = pb.GenerateResponse(start=START, text="c", token_ids=[3], finish_reason="FINISH_REASON_EOS")


@pytest.fixture(params=["sync", "async"])
def play(request, tmp_path, pauses):
    """Give a function that streams from a server, which follows one script for each call."""
    scripts, target = [], f"unix:{tmp_path}/s"

    def answer(message, context):
        stream.requests.append(message)
        stream.timeouts.append(context.time_remaining())
        for entry in scripts.pop(0):
            if isinstance(entry, tuple):
                trailers = {"tokenwire-error": entry[1], "tokenwire-retry": VERDICTS.get(entry[1])}
                context.set_trailing_metadata([pair for pair in trailers.items() if pair[1]])
                context.abort(grpc.StatusCode[entry[0]], "on cue")
            yield entry.SerializeToString()

    async def read_async(options, timeout):
        async with AsyncClient(target, **options) as client:
            return [chunk async for chunk in client.generate("Go", timeout=timeout)]

    def stream(*given, timeout=None, **options):
        scripts[:] = given
        stream.requests, stream.timeouts = [], []
        if request.param == "async":
            return asyncio.run(read_async(options, timeout))
        with Client(target, **options) as client:
            return list(client.generate("Go", timeout=timeout))

    handler = grpc.unary_stream_rpc_method_handler(answer, pb.GenerateRequest.FromString)
    service = "tokenwire.v1.GenerationService"
    handlers = [grpc.method_handlers_generic_handler(service, {"Generate": handler})]
    server = grpc.server(ThreadPoolExecutor(2), handlers)
    server.add_insecure_port(target)
    server.start()
    yield stream
    server.stop(0)


def test_it_goes_on_through_each_passing_failure(play):
    chunks = play(
        [HEAD, RESET],
        [("UNAVAILABLE", "LOADING")],
        [FULL],
        [MORE, DRAINED],
        [("CANCELLED", "")],
        [("FAILED_PRECONDITION", "RESUME_INCOMPATIBLE")],
        [("NOT_FOUND", "UNKNOWN_ADAPTER")],
        [LAST],
        timeout=500,
    )
    assert text_of(chunks) == "abc"
    assert [chunk.HasField("start") for chunk in chunks] == [True, False, False]
    held = [list(request.resume.token_ids) for request in play.requests]
    assert held == [[], [1], [1], [1], [1, 2], [1, 2], [1, 2], [1, 2]]
    assert {(r.resume.resume_token, r.request_id) for r in play.requests[1:]} == {("T", "made")}
    assert max(play.timeouts) < 510  # gRPC rounds a timeout up.


def test_after_heartbeats_alone_it_starts_anew(play):
    assert text_of(play([BEAT, DRAINED], [HEAD, LAST])) == "ac"
    assert not play.requests[1].HasField("resume")


def test_a_break_after_the_last_message_is_no_failure(play):
    assert text_of(play([HEAD, LAST, RESET])) == "ac"


@pytest.mark.parametrize(
    "failure",
    [
        ("INTERNAL", "JOB_FAILED"),
        ("ABORTED", "READER_STALLED"),
        ("INVALID_ARGUMENT", "INVALID_FIELD"),
        ("FAILED_PRECONDITION", "RESUME_MISMATCH"),
        ("RESOURCE_EXHAUSTED", ""),
        ("DEADLINE_EXCEEDED", ""),
    ],
    ids="-".join,
)
def test_a_failure_that_the_request_caused_is_never_retried(play, failure):
    with refused(*failure):
        play([HEAD, failure], [LAST])


@pytest.mark.parametrize(
    "head",
    [
        pb.GenerateResponse(start={}, text="a", token_ids=[1]),
        pb.GenerateResponse(start=START, text="the first part of a long echo"),
    ],
    ids=["no token offered", "text without tokens"],
)
def test_what_cannot_be_joined_is_not_resumed(play, head):
    with refused(*DRAINED):
        play([head, DRAINED], [LAST])


@pytest.mark.parametrize("attempts", [0, 3])
def test_the_attempts_are_bounded(play, attempts):
    with refused(*DRAINED):
        play(*[[HEAD, DRAINED]] * 9, resume_attempts=attempts)
    assert len(play.requests) == 1 + attempts


def test_it_does_not_wait_past_the_deadline(play, monkeypatch):
    monkeypatch.setattr(_retries, "LONG_PAUSES", (10**6, 10**6))
    with refused(*DRAINED):
        play([HEAD, DRAINED], [LAST], timeout=500)


def test_closing_the_client_ends_its_streams(scripted):
    _, server = scripted(context_length=2**22)
    with Client(server.target) as client:
        stream = client.generate("Go")
        next(stream)
    with refused("CANCELLED", ""):
        list(stream)


@pytest.mark.parametrize(
    "tries",
    [
        ([HEAD, DEAD], [MORE, DEAD]),
        ([HEAD, RESET], [MORE, ("CANCELLED", "")]),
        ([DEAD], [HEAD, DRAINED], [FULL], [MORE, RESET]),
        ([RESET], [("UNKNOWN", "")]),
    ],
    ids=["two deaths", "two crashes", "a death and a late crash", "before any message"],
)
def test_a_request_that_may_have_killed_two_replicas_is_not_sent_to_a_third(play, tries):
    with refused(*tries[-1][-1]):
        play(*tries, [LAST])
    assert len(play.requests) == len(tries)


def test_the_throttle_spares_a_call_that_has_lost_its_replica(play, monkeypatch):
    monkeypatch.setattr(_retries, "_THROTTLE_TOKENS", 0)
    monkeypatch.setattr(_client, "is_this_machine", lambda _: False)
    with refused(*FULL):
        play([FULL], [LAST])
    for lost in ([HEAD, RESET], [HEAD, DRAINED], [RESET], [DRAINED]):
        assert play(lost, [FULL], [FULL], [LAST])[-1].finish_reason
