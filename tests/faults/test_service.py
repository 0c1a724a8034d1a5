"""The service with no protocol in front of it, so that nothing else cancels a call."""

import asyncio
import logging
from contextlib import asynccontextmanager

import pytest

from tests.support.scripted import ScriptedModel
from tests.support.servers import TIMEOUT
from tokenwire_server.app.loading import ModelSetup
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.types import FinishReason, Request, StoppingOptions, Tokens
from tokenwire_server.preprocess.extensions import Hooks
from tokenwire_server.service.service import Service
from tokenwire_server.settings import Settings
from tokenwire_server.telemetry.record import Record
from tokenwire_server.telemetry.reporter import Telemetry


@pytest.fixture
def model(byte_level):
    return ScriptedModel(byte_level, slots=1)


@asynccontextmanager
async def opened(model):
    """Give a service around the model, and its totals."""
    settings, backend = Settings(model="scripted"), model.backend
    telemetry = Telemetry(settings)
    service = Service(telemetry, stall_seconds=TIMEOUT)
    await backend.load()
    setup = ModelSetup(settings)
    service.open(backend, setup.preprocessor(backend, Hooks([])))
    try:
        yield service, telemetry.totals
    finally:
        model.runner.resume()
        await backend.close()


async def chunks_of(service, timeout=None, max_tokens=2, **fields):
    fields = fields or {"prompt": "Go"}
    request = Request(stopping=StoppingOptions(max_tokens=max_tokens), **fields)
    record = Record("Generate", timeout, (), "none")
    async with service.call(record), service.generate(request, record) as chunks:
        return [chunk async for chunk in chunks]


async def until(condition):
    async with asyncio.timeout(TIMEOUT):
        while not condition():
            await asyncio.sleep(0.001)


def test_a_request_gives_chunks_with_their_usage(model):
    async def run():
        async with opened(model) as (service, _):
            return await chunks_of(service, max_tokens=9, prompt="Say:")

    tokens = model.script("Say:", "red green blue", 2)
    chunks = asyncio.run(run())
    assert "".join(chunk.delta.text for chunk in chunks).startswith("red green blue")
    assert [token for chunk in chunks for token in chunk.delta.token_ids][:4] == tokens
    assert [bool(chunk.start) for chunk in chunks] == [True] + [False] * (len(chunks) - 1)
    assert [bool(chunk.timing) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert chunks[-1].delta.ending.reason is FinishReason.MAX_TOKENS
    assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens) == (2, 9)


def test_a_deadline_ends_a_call_that_waits_in_the_queue(model, caplog):
    async def run():
        async with opened(model) as (service, totals):
            model.runner.pause()
            running = asyncio.create_task(chunks_of(service))
            await until(lambda: totals.running)
            with pytest.raises(TimeoutError):
                await chunks_of(service, timeout=0.2, tokens=Tokens([7]), request_id="late")
            await until(lambda: not totals.waiting)
            model.runner.resume()
            await running

    caplog.set_level(logging.INFO)
    asyncio.run(run())
    assert 'id="late" status=DEADLINE_EXCEEDED' in caplog.text
    assert [7] not in [batch[0].token_ids for batch in model.runner.batches]


def test_a_deadline_frees_the_slot_of_a_running_call(model):
    async def run():
        async with opened(model) as (service, totals):
            model.runner.pause()
            with pytest.raises(TimeoutError):
                await chunks_of(service, timeout=0.2)
            await until(lambda: not totals.running)
            assert model.backend.open_jobs == 0

    asyncio.run(run())


def test_a_drain_ends_readiness_refuses_the_queue_and_waits_for_what_runs(model):
    async def run():
        async with opened(model) as (service, totals):
            assert service.ready
            model.runner.pause()
            running = asyncio.create_task(chunks_of(service))
            await until(lambda: totals.running)
            queued = asyncio.create_task(chunks_of(service))
            await until(lambda: totals.waiting)
            draining = asyncio.create_task(service.drain(0, TIMEOUT))
            with pytest.raises(CallError) as caught:
                await queued
            assert caught.value.reason is Reason.SHUTTING_DOWN
            assert (service.ready, service.alive, draining.done()) == (False, True, False)
            model.runner.resume()
            await draining
            assert "".join(chunk.delta.text for chunk in await running) == "aa"

    asyncio.run(run())
