"""The handlers of `GenerationService`.

They take raw bytes, so that the service decides where a request is decoded, and a malformed one
gets one of our statuses.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc

from tokenwire import Completion
from tokenwire.v1 import generation_pb2 as pb
from tokenwire_server.api.grpc import requests, responses, statuses
from tokenwire_server.api.grpc.statuses import Context
from tokenwire_server.core.errors import CallError
from tokenwire_server.preprocess.pipeline import Preprocessor
from tokenwire_server.preprocess.validation import check_model_name
from tokenwire_server.service.service import Service
from tokenwire_server.telemetry.record import Record
from tokenwire_server.telemetry.reporter import Telemetry

_SERVICE = pb.DESCRIPTOR.services_by_name["GenerationService"]
SERVICE_NAME, _METHODS = _SERVICE.full_name, _SERVICE.methods_by_name


class GenerationHandlers:
    def __init__(self, service: Service, telemetry: Telemetry) -> None:
        self._service, self._telemetry = service, telemetry

    def handler(self) -> grpc.GenericRpcHandler:
        unary = grpc.unary_unary_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Generate": grpc.unary_stream_rpc_method_handler(self._generate),
            "Complete": unary(self._complete),
            "Tokenize": unary(self._tokenize),
            "Detokenize": unary(self._detokenize),
            "GetModel": unary(self._get_model),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def _generate(self, payload: bytes, context: Context) -> None:
        async with self._call("Generate", payload, context) as (request, record):
            pieces = self._service.model.vocabulary.pieces
            async with self._service.generate(request, record) as chunks:
                async for chunk in chunks:
                    try:
                        await context.write(responses.of_chunk(chunk, pieces).SerializeToString())
                    except grpc.aio.BaseError as error:  # The caller has gone.
                        raise asyncio.CancelledError from error

    async def _complete(self, payload: bytes, context: Context) -> bytes:
        async with self._call("Complete", payload, context) as (request, record):
            pieces, messages = self._service.model.vocabulary.pieces, []
            async with self._service.generate(request, record) as chunks:
                async for chunk in chunks:
                    messages.append(responses.of_chunk(chunk, pieces))
                    await asyncio.sleep(0)  # A backlog of logprobs must not hold up other calls.
            whole = Completion.join(messages)
            response = pb.CompleteResponse(choices=whole.choices, usage=whole.usage)
            return responses.serialize(response, "use Generate")

    async def _tokenize(self, payload: bytes, context: Context) -> bytes:
        async with self._call("Tokenize", payload, context) as (request, record):
            ids, text = await self._service.preprocess(Preprocessor.tokenize, request, record)
            response = pb.TokenizeResponse(token_ids=ids, text=text)
            return responses.serialize(response, "send less text")

    async def _detokenize(self, payload: bytes, context: Context) -> bytes:
        async with self._call("Detokenize", payload, context) as (request, record):
            text = await self._service.preprocess(Preprocessor.detokenize, request, record)
            return responses.serialize(pb.DetokenizeResponse(text=text), "send fewer tokens")

    async def _get_model(self, payload: bytes, context: Context) -> bytes:
        async with self._call("GetModel", payload, context) as (request, _):
            check_model_name(request.model, self._service.model)
            return responses.of_model(self._service.model).SerializeToString()

    @asynccontextmanager
    async def _call(
        self, method: str, payload: bytes, context: Context
    ) -> AsyncIterator[tuple[Any, Record]]:
        """Decode a call's request, and end the call with a status and a load report."""
        route, headers = f"{SERVICE_NAME}/{method}", context.invocation_metadata() or ()
        record = Record(route, context.time_remaining(), headers, "grpc")
        try:
            async with self._service.call(record):
                decoder = partial(requests.decode, getattr(pb, _METHODS[method].input_type.name))
                yield await self._service.decode(decoder, payload, record), record
        except CallError as error:
            report, started = self._telemetry.load_report(), record.started is not None
            await statuses.abort(context, error, report, reached_engine=started)
        except TimeoutError:
            # The caller's own timer usually fires first, so both must give the same status.
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")
        context.set_trailing_metadata((self._telemetry.load_report(),))
