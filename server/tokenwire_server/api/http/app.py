"""The routes, and what surrounds each call: who may make it, its record, and how it fails."""

import base64
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import msgspec
from starlette.datastructures import QueryParams
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from tokenwire_server.api.http import anthropic, errors
from tokenwire_server.api.http.access import Access
from tokenwire_server.api.http.exchange import Exchange
from tokenwire_server.api.http.handlers import Call, Handlers, Reader
from tokenwire_server.api.http.openai import chat_completions, completions, responses
from tokenwire_server.api.http.replies import Translation
from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.service.service import Service
from tokenwire_server.telemetry.record import Record
from tokenwire_server.telemetry.reporter import Telemetry

Handler: TypeAlias = Callable[[Call], Awaitable[None]]


@dataclass(frozen=True)
class _Operation:
    verb: str
    path: str
    handler: Handler
    uses_model: bool = False
    chat: bool = False
    task: str = ""

    @property
    def public_path(self) -> str:
        return self.path.replace(":path", "")


def _operations(handlers: Handlers) -> list[_Operation]:
    def generating(path: str, translate: Reader[Translation], *, chat: bool = True) -> _Operation:
        return _Operation("POST", path, partial(handlers.generate, translate), True, chat)

    return [
        generating("/v1/chat/completions", chat_completions.translate),
        generating("/v1/completions", completions.translate, chat=False),
        generating("/v1/responses", responses.translate),
        generating("/v1/messages", anthropic.translate),
        _Operation("POST", "/v1/messages/count_tokens", handlers.count_tokens),
        _Operation("POST", "/v1/embeddings", handlers.embed, True, task="embeddings"),
        _Operation("POST", "/v1/rerank", handlers.rerank, True, task="rerank"),
        _Operation("POST", "/tokenize", handlers.tokenize),
        _Operation("POST", "/detokenize", handlers.detokenize),
        _Operation("GET", "/tokenizer_info", handlers.tokenizer_info),
        _Operation("GET", "/v1/models", handlers.list_models),
        _Operation("GET", "/v1/models/{model:path}", handlers.get_model),
    ]


class App:
    def __init__(
        self, service: Service, telemetry: Telemetry, access: Access, stall_seconds: float
    ) -> None:
        self._service, self._telemetry, self._access = service, telemetry, access
        self._operations = _operations(Handlers(service, telemetry))
        endpoint = partial(_Endpoint, stall_seconds=stall_seconds, last_headers=self._last_headers)
        routes = [Route(op.path, endpoint(partial(self._call, op))) for op in self._operations]
        routes.append(Route("/health", endpoint(self._health)))
        router = Router(routes, redirect_slashes=False, default=endpoint(self._unknown_route))
        self.asgi = access.with_cors(router)

    async def _call(self, operation: _Operation, exchange: Exchange) -> None:
        try:
            tenant = self._access.tenant_of(exchange)
            _check_verb(operation, exchange)
        except CallError as refusal:
            await self._turn_away(exchange, refusal)
            return
        call = Call(exchange, _record(operation, exchange))
        call.record.tenant = tenant
        try:
            async with self._service.call(call.record):
                await _handle(operation, call)
        except CallError as error:
            await _fail(call, error)

    async def _health(self, exchange: Exchange) -> None:
        """It needs no token, and knows the names that gRPC's health service does."""
        name = QueryParams(exchange.scope["query_string"]).get("service")
        serving = self._service.alive if name == "liveness" else self._service.ready
        status = msgspec.json.encode({"status": "SERVING" if serving else "NOT_SERVING"})
        await exchange.send_json(status, 200 if serving else 503)

    async def _unknown_route(self, exchange: Exchange) -> None:
        paths = ", ".join(each.public_path for each in self._operations)
        message = f"there is no {exchange.scope['path']}; this server has {paths}, /health"
        try:
            self._access.tenant_of(exchange)
        except CallError as refusal:
            await self._turn_away(exchange, refusal)
        else:
            await self._turn_away(exchange, CallError(Reason.UNKNOWN_ROUTE, message))

    async def _turn_away(self, exchange: Exchange, refusal: CallError) -> None:
        """The headers alone decided it, so a stranger's body is never kept."""
        self._telemetry.turned_away(refusal.reason)
        await _send_error(exchange, refusal, reached_engine=False)

    def _last_headers(self) -> dict[str, str]:
        name, report = self._telemetry.load_report()
        headers = {name: base64.b64encode(report).decode()}
        # A client that connects anew is sent to a replica that is ready.
        return headers if self._service.ready else headers | {"connection": "close"}


@dataclass
class _Endpoint:
    """Starlette takes an object for an ASGI application, where it would wrap a function."""

    answer: Callable[[Exchange], Awaitable[None]]
    stall_seconds: float
    last_headers: Callable[[], dict[str, str]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self.stall_seconds, self.last_headers)
        async with exchange.until_disconnect():
            try:
                await self.answer(exchange)
            except CallError:  # The caller does not even read an error.
                await exchange.abort()


def _check_verb(operation: _Operation, exchange: Exchange) -> None:
    if (verb := exchange.scope["method"]) != operation.verb:
        exchange.response_headers["allow"] = operation.verb
        message = f"{operation.public_path} takes {operation.verb}, not {verb}"
        raise CallError(Reason.UNKNOWN_ROUTE, message, http_status=405)


def _record(operation: _Operation, exchange: Exchange) -> Record:
    route = f"{operation.verb} {operation.public_path}"
    record = Record(route, None, exchange.headers.items(), "http", operation.uses_model)
    record.chat, record.task = operation.chat, operation.task
    # A proxy may have set it, so one that is unfit is replaced, not refused.
    record.request_id = exchange.name_request(
        exchange.headers.get("x-request-id", ""), record.request_id
    )
    return record


async def _handle(operation: _Operation, call: Call) -> None:
    """Note the status that the caller has got or will get, before the record is reported."""
    status = None
    try:
        await operation.handler(call)
    except Exception as error:
        status = errors.status_of(error) if isinstance(error, CallError) else 500
        raise
    finally:
        call.record.http_status = call.exchange.status or status


async def _fail(call: Call, error: CallError) -> None:
    if not call.exchange.status:
        await _send_error(call.exchange, error, reached_engine=call.record.started is not None)
    elif call.stream and error.reason is not Reason.READER_STALLED:
        await call.exchange.send_last_events(call.stream.error_events(error))
    else:
        await call.exchange.abort()


async def _send_error(exchange: Exchange, error: CallError, *, reached_engine: bool) -> None:
    headers, path = exchange.headers, exchange.scope["path"]
    is_anthropic = path.startswith("/v1/messages") or "anthropic-version" in headers
    body = errors.for_anthropic(error) if is_anthropic else errors.for_openai(error)
    exchange.response_headers |= errors.headers_of(error, headers, reached_engine)
    await exchange.send_json(msgspec.json.encode(body), errors.status_of(error))
