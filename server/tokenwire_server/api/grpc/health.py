"""`grpc.health.v1.Health`. The library's own cannot end a watch, which then holds up the exit.

These calls need no token, so what they may hold is bounded. Each handler reads its own request,
since gRPC would wait for one without end, and then keep it for as long as the call lasts.
"""

from contextlib import suppress

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2

from tokenwire_server.api.grpc.handlers import SERVICE_NAMES
from tokenwire_server.api.grpc.statuses import Context
from tokenwire_server.core.limiter import EvictingLimiter
from tokenwire_server.service.service import Service

_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
HEALTH_SERVICE = _HEALTH.full_name

_LIVENESS = "liveness"
_NAMES = ("", *SERVICE_NAMES, _LIVENESS)
_Response = health_pb2.HealthCheckResponse

_REQUEST_BYTES = 1024
_ARRIVING_REQUESTS = 32
_ARRIVAL_SECONDS = 10
_WATCHES = 2048
# A client watches again at once, so too many of them would otherwise evict each other nonstop.
_WATCH_GRACE_SECONDS = 5


class Health:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._arriving = EvictingLimiter(_ARRIVING_REQUESTS, timeout=_ARRIVAL_SECONDS)
        self._watches = EvictingLimiter(_WATCHES, grace=_WATCH_GRACE_SECONDS)

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Check": grpc.stream_unary_rpc_method_handler(self._check),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch),
        }
        if "List" in _HEALTH.methods_by_name:  # The oldest stubs that we accept lack it.
            methods["List"] = grpc.stream_unary_rpc_method_handler(self._list)
        return grpc.method_handlers_generic_handler(HEALTH_SERVICE, methods)

    async def _check(self, _: object, context: Context) -> bytes:
        if (name := await self._read_name(context)) not in _NAMES:
            names = ", ".join(map(repr, _NAMES))
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the health names are {names}")
        return self._status(name).SerializeToString()

    async def _list(self, _: object, context: Context) -> bytes:
        await self._read_name(context)  # An empty request reads as one with no name.
        statuses = {name: self._status(name) for name in _NAMES}
        listed = health_pb2.HealthListResponse(statuses=statuses)  # type: ignore[attr-defined]
        return bytes(listed.SerializeToString())

    async def _watch(self, _: object, context: Context) -> None:
        name = await self._read_name(context)
        await context.send_initial_metadata(())  # An eviction must not interrupt these.
        try:
            async with self._watches.slot():
                await self._tell_changes(name, context)
        except TimeoutError:
            limit = f"the limit is {_WATCHES} watches; watch again later"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, limit)

    async def _tell_changes(self, name: str, context: Context) -> None:
        told = None
        while True:
            if (status := self._status(name)) != told:
                told = status
                try:
                    await context.write(status.SerializeToString())
                except grpc.aio.BaseError:  # The caller has gone.
                    return
            elif self._service.closed:
                return
            else:
                await self._service.changed()

    def _status(self, name: str) -> _Response:
        if name not in _NAMES:
            return _Response(status=_Response.SERVICE_UNKNOWN)
        serving = self._service.alive if name == _LIVENESS else self._service.ready
        return _Response(status="SERVING" if serving else "NOT_SERVING")

    async def _read_name(self, context: Context) -> str:
        try:
            async with self._arriving.slot():
                name = _name_in(await context.read())
        except TimeoutError:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the request came too slowly")
        if name is None:
            expected = f"expected a health request of at most {_REQUEST_BYTES} bytes"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, expected)
        return name


def _name_in(payload: object) -> str | None:
    if isinstance(payload, bytes) and len(payload) <= _REQUEST_BYTES:
        with suppress(DecodeError):
            return health_pb2.HealthCheckRequest.FromString(payload).service
    return None
