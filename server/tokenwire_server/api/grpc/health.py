"""`grpc.health.v1.Health`. The library's own cannot end a watch, which then holds up the exit."""

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2

from tokenwire_server.api.grpc.handlers import SERVICE_NAME
from tokenwire_server.api.grpc.statuses import Context
from tokenwire_server.service.service import Service

HEALTH_SERVICE = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name

_LIVENESS = "liveness"
_NAMES = ("", SERVICE_NAME, _LIVENESS)
_Response = health_pb2.HealthCheckResponse


class Health:
    def __init__(self, service: Service) -> None:
        self._service = service

    def handler(self) -> grpc.GenericRpcHandler:
        codecs = (None, _Response.SerializeToString)
        methods: dict[str, grpc.RpcMethodHandler[bytes, _Response]] = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *codecs),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *codecs),
        }
        return grpc.method_handlers_generic_handler(HEALTH_SERVICE, methods)

    async def _check(self, payload: bytes, context: Context) -> _Response:
        if (name := await _name(payload, context)) not in _NAMES:
            names = ", ".join(map(repr, _NAMES))
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the health names are {names}")
        return self._status(name)

    async def _watch(self, payload: bytes, context: Context) -> None:
        name, told = await _name(payload, context), None
        while True:
            if (status := self._status(name)) != told:
                told = status
                await context.write(status)
            elif self._service.closed:
                return
            else:
                await self._service.changed()

    def _status(self, name: str) -> _Response:
        if name not in _NAMES:
            return _Response(status=_Response.SERVICE_UNKNOWN)
        serving = self._service.alive if name == _LIVENESS else self._service.ready
        return _Response(status="SERVING" if serving else "NOT_SERVING")


async def _name(payload: bytes, context: Context) -> str:
    """gRPC would log a traceback for a malformed request, and these calls need no token."""
    try:
        return health_pb2.HealthCheckRequest.FromString(payload).service
    except DecodeError:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "not a HealthCheckRequest")
