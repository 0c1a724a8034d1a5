"""The handlers of `GenerationService` and `EmbeddingService`.

They read raw bytes, so that the service decides where a request is decoded, and a malformed one
gets one of our statuses. They are registered as taking a stream, because gRPC would keep a unary
request in memory for as long as its call lasts.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf import message_factory

from tokenwire import Completion
from tokenwire.v1 import embedding_pb2
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_server.api.grpc import requests, responses, statuses
from tokenwire_server.api.grpc.arrivals import ArrivingRequests
from tokenwire_server.api.grpc.authentication import Authenticator
from tokenwire_server.api.grpc.statuses import Context
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError
from tokenwire_server.preprocess.validation import check_model_name
from tokenwire_server.service.service import Service
from tokenwire_server.telemetry.record import Record
from tokenwire_server.telemetry.reporter import Telemetry

_GENERATION = pb.DESCRIPTOR.services_by_name["GenerationService"]
_EMBEDDING = embedding_pb2.DESCRIPTOR.services_by_name["EmbeddingService"]
SERVICE_NAMES = (_GENERATION.full_name, _EMBEDDING.full_name)
_METHODS = {**_GENERATION.methods_by_name, **_EMBEDDING.methods_by_name}
# These methods use the model. Each that does not generate maps to its operation in telemetry.
_TASKS = {
    "Generate": "",
    "Complete": "",
    "Score": "score",
    "Embed": "embeddings",
    "Rerank": "rerank",
}


class Handlers:
    def __init__(
        self,
        service: Service,
        telemetry: Telemetry,
        authenticator: Authenticator,
        stall_seconds: float,
    ) -> None:
        self._service, self._telemetry, self._authenticator = service, telemetry, authenticator
        self._arriving = ArrivingRequests(stall_seconds)

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        unary = grpc.stream_unary_rpc_method_handler
        generation: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Generate": grpc.stream_stream_rpc_method_handler(self._generate),
            "Complete": unary(self._complete),
            "Score": unary(self._score),
            "Tokenize": unary(self._tokenize),
            "Detokenize": unary(self._detokenize),
            "GetModel": unary(self._get_model),
        }
        embedding: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Embed": unary(self._embed),
            "Rerank": unary(self._rerank),
        }
        return list(
            map(grpc.method_handlers_generic_handler, SERVICE_NAMES, (generation, embedding))
        )

    async def _generate(self, _: object, context: Context) -> None:
        first_write: list[asyncio.Task[None]] = []
        async with (
            self._call("Generate", context, first_write) as record,
            self._service.generate(await self._read(context, record), record) as chunks,
        ):
            pieces = self._service.vocabulary.pieces
            async for chunk in chunks:
                write = _write(context, responses.of_chunk(chunk, pieces).SerializeToString())
                if first_write:
                    await write
                else:
                    # It carries the headers. If it were interrupted, gRPC would send them again
                    # with the status, which would fail.
                    first_write.append(asyncio.create_task(write))
                    await asyncio.shield(first_write[0])

    async def _complete(self, _: object, context: Context) -> bytes:
        async with self._call("Complete", context) as record:
            messages, size, hint = [], 0, "use Generate"
            async with self._service.generate(await self._read(context, record), record) as chunks:
                async for chunk in chunks:
                    messages.append(responses.of_chunk(chunk, self._service.vocabulary.pieces))
                    size += responses.content_bytes(messages[-1])
                    limits.check_response(size, hint)
                    await asyncio.sleep(0)  # A backlog of logprobs must not hold up other calls.
            whole = Completion.join(messages)
            response = pb.CompleteResponse(choices=whole.choices, usage=whole.usage)
            return responses.serialize(response, hint)

    async def _score(self, _: object, context: Context) -> bytes:
        async with self._call("Score", context) as record:
            result = await self._service.score(await self._read(context, record), record)
            return responses.of_scores(result).SerializeToString()

    async def _embed(self, _: object, context: Context) -> bytes:
        async with self._call("Embed", context) as record:
            request, model = await self._read(context, record), self._service.model
            responses.check_embeddings_fit(request, model)
            result = await self._service.embed(request, record)
            encode = partial(responses.encode_embeddings, result, model)
            return await self._service.offload(encode, result.value.size // 4, record)

    async def _rerank(self, _: object, context: Context) -> bytes:
        async with self._call("Rerank", context) as record:
            result = await self._service.rerank(await self._read(context, record), record)
            return responses.of_ranks(result).SerializeToString()

    async def _tokenize(self, _: object, context: Context) -> bytes:
        async with self._call("Tokenize", context) as record:
            request = await self._read(context, record)
            ids, text = await self._service.tokenize(request, record)
            response = pb.TokenizeResponse(token_ids=ids, text=text)
            return responses.serialize(response, "send less text")

    async def _detokenize(self, _: object, context: Context) -> bytes:
        async with self._call("Detokenize", context) as record:
            request = await self._read(context, record)
            text = await self._service.detokenize(request, record)
            return responses.serialize(pb.DetokenizeResponse(text=text), "send fewer tokens")

    async def _get_model(self, _: object, context: Context) -> bytes:
        async with self._call("GetModel", context) as record:
            check_model_name((await self._read(context, record)).model, self._service.model)
            return responses.of_model(self._service.model_for(record)).SerializeToString()

    async def _read(self, context: Context, record: Record) -> Any:
        payload = await self._arriving.read(context, record.tenant.id)
        if not isinstance(payload, bytes):
            raise asyncio.CancelledError  # The caller left before it had sent its request.
        # An overloaded server does not decode a request, but counts it under its kind.
        record.chat = record.uses_model and not record.task and requests.holds_chat(payload)
        kind = message_factory.GetMessageClass(_METHODS[record.method].input_type)
        return await self._service.decode(partial(requests.decode, kind), payload, record)

    @asynccontextmanager
    async def _call(
        self, method: str, context: Context, writes: Iterable[Awaitable[None]] = ()
    ) -> AsyncIterator[Record]:
        """Open a call on the service, and end it with a status and a load report after `writes`."""
        route = f"{_METHODS[method].containing_service.full_name}/{method}"
        headers = context.invocation_metadata() or ()
        record = Record(route, context.time_remaining(), headers, "grpc", method in _TASKS)
        record.tenant = await self._authenticator.tenant_of(context)
        record.task = _TASKS.get(method, "")
        try:
            async with self._service.call(record):
                yield record
        except CallError as error:
            await asyncio.gather(*writes)
            report, started = self._telemetry.load_report(), record.started is not None
            await statuses.abort(context, error, report, reached_engine=started)
        except TimeoutError:
            await asyncio.gather(*writes)
            # The caller's own timer usually fires first, so both must give the same status.
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")
        context.set_trailing_metadata((self._telemetry.load_report(),))


async def _write(context: Context, message: bytes) -> None:
    try:
        await context.write(message)
    except grpc.aio.BaseError as error:  # The caller has gone.
        raise asyncio.CancelledError from error
