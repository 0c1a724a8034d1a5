"""The handler of each route that calls the service."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, TypeVar
from urllib.parse import quote

import msgspec

from tokenwire_server.api.http import answers, anthropic, embeddings, models, tokens
from tokenwire_server.api.http.exchange import Exchange
from tokenwire_server.api.http.fields import Fields, Ignored
from tokenwire_server.api.http.known_fields import (
    GENERATION,
    POOLING,
    PROMPT,
    KnownFields,
    refuse_unread,
)
from tokenwire_server.api.http.openai.logprobs import spelling
from tokenwire_server.api.http.replies import Json, Reply, Translation
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.limiter import EvictingLimiter
from tokenwire_server.core.model import ServedModel
from tokenwire_server.service.service import Service
from tokenwire_server.telemetry.record import Record
from tokenwire_server.telemetry.reporter import Telemetry

T = TypeVar("T")
Reader: TypeAlias = Callable[[Fields, ServedModel], T]

_PATH_CHARACTERS = 64


@dataclass
class Call:
    exchange: Exchange
    record: Record
    stream: Reply | None = None  # It can write an error into a response that has begun.


class Handlers:
    def __init__(self, service: Service, telemetry: Telemetry) -> None:
        self._service, self._telemetry = service, telemetry
        self._arriving = EvictingLimiter(limits.BACKLOG_BYTES)

    async def generate(self, translate: Reader[Translation], call: Call) -> None:
        translation = await self._read(translate, call, GENERATION)
        call.exchange.name_request(translation.requests[0].request_id, call.record.request_id)
        call.stream = translation.reply if translation.streams else None
        send = answers.stream if translation.streams else answers.whole
        with translation.sources.in_errors():
            await send(self._service, translation, call.record, call.exchange)

    async def embed(self, call: Call) -> None:
        request, sources, encode = await self._read(embeddings.read_embeddings, call, POOLING)
        with sources.in_errors():
            result = await self._service.embed(request, call.record)
        await self._send_encoded(partial(encode, result), result.value.size, call)

    async def rerank(self, call: Call) -> None:
        request, sources, encode = await self._read(embeddings.read_rerank, call, POOLING)
        with sources.in_errors():
            result = await self._service.rerank(request, call.record)
        await self._send_encoded(partial(encode, result), call.record.request_bytes, call)

    async def count_tokens(self, call: Call) -> None:
        [request], sources, *_ = await self._read(anthropic.translate, call, PROMPT)
        with sources.in_errors():
            ids, _ = await self._service.tokenize(request, call.record)
        await self._send({"input_tokens": len(ids)}, call)

    async def tokenize(self, call: Call) -> None:
        request, sources, spells = await self._read(tokens.read_tokenize, call, PROMPT)
        model = self._service.model
        with sources.in_errors():
            ids, _ = await self._service.tokenize(request, call.record)
        await self._send_encoded(partial(_encode_tokens, ids, model, spells), len(ids), call)

    async def detokenize(self, call: Call) -> None:
        request, sources = await self._read(tokens.read_detokenize, call, {})
        with sources.in_errors():
            text = await self._service.detokenize(request, call.record)
        await self._send({"prompt": text}, call)

    async def list_models(self, call: Call) -> None:
        await self._send(models.listed(self._service.model_for(call.record)), call)

    async def get_model(self, call: Call) -> None:
        name = call.exchange.scope["path_params"]["model"]
        await self._send(models.described(self._service.model_for(call.record), name), call)

    async def tokenizer_info(self, call: Call) -> None:
        await self._send(models.tokenizer_info(self._service.model), call)

    async def _read(self, reader: Reader[T], call: Call, known: KnownFields) -> T:
        service, record = self._service, call.record
        service.check_accepting(record)  # An overloaded server does not even keep the body.
        payload = await call.exchange.read_body(self._arriving, record.tenant.id)
        decoder = partial(_decode, reader, known, service.model_for(record))
        result, ignored = await service.decode(decoder, payload, record)
        metrics = self._telemetry.metrics
        metrics.ignored_fields(record.method, null=ignored.null, unused=ignored.unused)
        if ignored.paths:
            paths = (quote(path[:_PATH_CHARACTERS], safe="[]") for path in ignored.paths)
            call.exchange.response_headers["tokenwire-ignored"] = ", ".join(paths)
        return result

    async def _send_encoded(self, encode: Callable[[], bytes], size: int, call: Call) -> None:
        await call.exchange.send_json(await self._service.offload(encode, size, call.record))

    async def _send(self, value: Json, call: Call) -> None:
        await call.exchange.send_json(msgspec.json.encode(value))


def _decode(
    reader: Reader[T], known: KnownFields, model: ServedModel, payload: bytes
) -> tuple[T, Ignored]:
    try:
        body = Fields.of_body(payload)
        result = reader(body, model)
        refuse_unread(body, known)
        return result, body.ignored()
    except RecursionError as error:
        message = f"a field is nested more than {limits.JSON_DEPTH} deep"
        raise CallError(Reason.LIMIT_EXCEEDED, message, limit=limits.JSON_DEPTH) from error


def _encode_tokens(ids: Sequence[int], model: ServedModel, spells: bool) -> bytes:
    spelled = [spelling(token, model.vocabulary) for token in ids] if spells else None
    context = model.info.context_length
    answer = {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": spelled}
    return msgspec.json.encode(answer)
