"""A deadline or a cancellation may end a call at any moment, and is never logged as a fault."""

import asyncio
import logging
import random
from contextlib import suppress

import grpc
import pytest

from tests.support.servers import TIMEOUT, eventually
from tokenwire.v1 import generation_pb2 as pb
from tokenwire.v1.generation_pb2_grpc import GenerationServiceStub

CALLERS, CALLS_EACH = 12, 60
# These calls end as their deadline comes, are cut short, or are refused.
MAX_TOKENS = (1, 3, 10_000, 10**8)


def test_calls_that_end_in_the_queue_or_in_mid_answer_leave_no_error(scripted, caplog):
    model, server = scripted(slots=2, context_length=2**16)
    rng, codes = random.Random(0), set()

    async def call_once(stub):
        stopping = {"max_tokens": rng.choice(MAX_TOKENS)}
        request = pb.GenerateRequest(tokens={"ids": [300]}, stopping=stopping)
        streams = rng.random() < 0.5
        call = (stub.Generate if streams else stub.Complete)(request, timeout=rng.uniform(0, 0.05))
        if rng.random() < 0.2:
            server.loop.call_later(rng.uniform(0, 0.03), call.cancel)
        with suppress(grpc.RpcError, asyncio.CancelledError):
            _ = [message async for message in call] if streams else await call
        codes.add((await call.code()).name)

    async def keep_calling():
        async with grpc.aio.insecure_channel(server.target) as channel:
            for _ in range(CALLS_EACH):
                await call_once(GenerationServiceStub(channel))

    callers = [
        asyncio.run_coroutine_threadsafe(keep_calling(), server.loop) for _ in range(CALLERS)
    ]
    for caller in callers:
        caller.result(TIMEOUT)
    server.wait_for_load(running=0)
    eventually(lambda: not model.backend.open_jobs)
    assert codes >= {"DEADLINE_EXCEEDED", "CANCELLED"}
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_a_call_that_ends_during_its_first_write_still_gets_its_status(scripted, caplog):
    caplog.set_level("INFO")
    _, server = scripted(settings={"stall_seconds": 0.2})
    narrow_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 8)]
    with grpc.insecure_channel(server.target, narrow_window) as channel:
        GenerationServiceStub(channel).GetModel(pb.GetModelRequest(), TIMEOUT)
        call = GenerationServiceStub(channel).Generate(pb.GenerateRequest(prompt="Go"), TIMEOUT)
        eventually(lambda: "reason=READER_STALLED" in caplog.text)
        server.wait_for_load(running=0)
        assert next(call).start.request_id
        with pytest.raises(grpc.RpcError, match="the stream was not read"):
            next(call)
    assert "ERROR" not in caplog.text


def test_another_error_of_grpcs_is_still_logged(scripted, caplog):
    scripted()
    error = grpc.aio.InternalError("Failed grpc_call_start_batch")
    logging.getLogger("grpc._cython.cygrpc").error("a batch was not valid", exc_info=error)
    assert "a batch was not valid" in caplog.text
