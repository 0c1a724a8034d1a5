"""Server reflection. The library has only `v1alpha`, which differs from `v1` in name alone."""

from collections.abc import AsyncIterator
from functools import cache
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, text_format
from grpc_reflection.v1alpha import reflection, reflection_pb2

from tokenwire_server.api.arrivals import arriving
from tokenwire_server.api.grpc import statuses
from tokenwire_server.api.grpc.arrivals import MAX_READING
from tokenwire_server.core.errors import CallError
from tokenwire_server.core.limiter import EvictingLimiter

_SERVICES = ("grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME)


def reflection_handlers(*services: str) -> list[grpc.GenericRpcHandler]:
    _describe_v1()
    servicer = reflection.aio.ReflectionServicer((*services, *_SERVICES))
    reading = EvictingLimiter(MAX_READING)
    info = grpc.stream_stream_rpc_method_handler(
        lambda _, context: servicer.ServerReflectionInfo(_requests(context, reading), context),
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    methods = {"ServerReflectionInfo": info}
    return [grpc.method_handlers_generic_handler(name, methods) for name in _SERVICES]


async def _requests(context: Any, reading: EvictingLimiter) -> AsyncIterator[Any]:
    """A stream that awaits a request may hold most of a large one, so their number is bounded."""
    while True:
        try:
            async with arriving(reading, tenant=""):
                request = await context.read()
        except CallError as error:
            await statuses.abort(context, error)
        if request is grpc.aio.EOF:
            return
        yield request


@cache
def _describe_v1() -> None:
    """Tools such as `grpcurl describe` fail on a service that is listed but has no descriptor."""
    alpha = descriptor_pb2.FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    alpha.ClearField("options")  # They mark the file as deprecated.
    renamed = text_format.MessageToString(alpha).replace("v1alpha", "v1")
    descriptor_pool.Default().Add(text_format.Parse(renamed, descriptor_pb2.FileDescriptorProto()))
