"""What a client needs in a service mesh: metadata, tokens that rotate, tracing and a clean end."""

import asyncio
import inspect
from unittest import mock

import pytest
from opentelemetry.instrumentation.grpc import GrpcAioInstrumentorClient, GrpcInstrumentorClient
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.support.servers import refused, text_of
from tokenwire import AsyncClient, Client
from tokenwire_server.api.grpc import handlers


@pytest.fixture
def headers():
    """Give a function that returns the metadata of each call that the server has had."""
    with mock.patch.object(handlers, "Record", wraps=handlers.Record) as records:
        yield lambda: [list(map(tuple, call.args[2])) for call in records.call_args_list]


@pytest.fixture
def spans():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrumentors = (GrpcInstrumentorClient(), GrpcAioInstrumentorClient())
    # The synchronous instrumentor uses only the global provider, which can be set only once.
    with mock.patch("opentelemetry.trace.get_tracer_provider", return_value=provider):
        for instrumentor in instrumentors:
            instrumentor.instrument()
        yield exporter.get_finished_spans
    for instrumentor in instrumentors:
        instrumentor.uninstrument()


def test_both_clients_work_under_opentelemetry(scripted, spans, headers):
    _, server = scripted(context_length=2**22)
    with Client(server.target, metadata={"x-tenant": "a"}) as client:
        assert text_of(client.generate("Go", max_tokens=2)) == "aa"
        assert client.complete("Go", max_tokens=2).text == "aa"
        with refused("INVALID_ARGUMENT", "INVALID_FIELD"):
            next(client.generate("Go", top_p=2))
        for _ in client.generate("Go"):
            break
        server.wait_for_load(running=0)

    async def run():
        async with AsyncClient(server.target, metadata={"x-tenant": "a"}) as client:
            assert text_of([chunk async for chunk in client.generate("Go", max_tokens=2)]) == "aa"
            assert (await client.complete("Go", max_tokens=2)).text == "aa"
            with refused("INVALID_ARGUMENT", "INVALID_FIELD"):
                await anext(client.generate("Go", top_p=2))
            async for _ in client.generate("Go"):
                break
            await asyncio.to_thread(server.wait_for_load, running=0)

    asyncio.run(run())
    sent = [dict(pairs) for pairs in headers()]
    assert [pairs["x-tenant"] for pairs in sent] == ["a"] * 8
    traces = {f"{span.context.trace_id:032x}" for span in spans()}
    assert {pairs["traceparent"].split("-")[1] for pairs in sent} <= traces


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_a_calls_metadata_is_laid_over_the_clients(scripted, headers, kind):
    _, server = scripted()
    own = {"metadata": [("x-route", "b"), ("x-route", "c"), ("x-id-bin", b"\0")]}

    async def run():
        client = kind(server.target, metadata={"X-Tenant": "t", "x-route": "a"})
        stream = client.generate("Go", max_tokens=1, **own)
        results = [
            anext(stream) if kind is AsyncClient else next(stream),
            client.complete("Go", max_tokens=1, **own),
            client.tokenize("Go", **own),
            client.detokenize([300], **own),
            client.get_model(**own),
            client.health(**own),
            client.get_model(),
            client.close(),
        ]
        for result in filter(inspect.isawaitable, results):
            await result

    asyncio.run(run())
    *with_own, without = ([pair for pair in pairs if pair[0][:2] == "x-"] for pairs in headers())
    assert with_own == [[("x-tenant", "t"), *own["metadata"]]] * 5
    assert without == [("x-tenant", "t"), ("x-route", "a")]


@pytest.mark.parametrize(
    ("metadata", "kind"),
    [({"a b": "c"}, ValueError), ({"a": "secret\n"}, ValueError), ({"a-bin": "secret"}, TypeError)],
)
def test_bad_metadata_is_named_but_not_quoted(tmp_path, metadata, kind):
    with (
        Client(f"unix:{tmp_path}/none") as client,
        pytest.raises(kind, match="metadata: ") as caught,
    ):
        client.generate("Go", metadata=metadata)
    assert "secret" not in str(caught.value)


def test_a_token_rotates_under_an_open_client(scripted, tmp_path):
    accepted, held = tmp_path / "accepted", tmp_path / "held"
    accepted.write_text("old\n")
    held.write_text("old\n")
    _, server = scripted(settings={"token_file": str(accepted)})
    with Client(server.target, token=held.read_text) as client:
        assert client.get_model().model
        accepted.write_text("newer\n")
        with refused("UNAUTHENTICATED", "BAD_TOKEN"):
            client.get_model()
        held.write_text("newer\n")
        assert text_of(client.generate("Go", max_tokens=1)) == "a"


def test_closing_an_async_client_fails_its_calls_but_a_cancelled_task_stays_so(scripted):
    _, server = scripted(context_length=2**22)

    async def read(stream):
        async for _ in stream:
            pass

    async def run():
        client = AsyncClient(server.target)
        await anext(idle := client.generate("Go"))
        calls = (read(client.generate("Go")), client.complete("Go"), client.complete("Go"))
        reading, waiting, cancelled = map(asyncio.create_task, calls)
        await asyncio.to_thread(server.wait_for_load, running=4)
        cancelled.cancel()
        await client.close()
        for call in (reading, waiting, read(idle), client.get_model(), client.health()):
            with refused("CANCELLED", ""):
                await call
        with pytest.raises(asyncio.CancelledError):
            await cancelled

    asyncio.run(run())
