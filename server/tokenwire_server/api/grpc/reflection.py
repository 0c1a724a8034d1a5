"""Server reflection. The library has only `v1alpha`, which differs from `v1` in name alone."""

from functools import cache

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, text_format
from grpc_reflection.v1alpha import reflection, reflection_pb2

_SERVICES = ("grpc.reflection.v1.ServerReflection", reflection.SERVICE_NAME)


def reflection_handlers(*services: str) -> list[grpc.GenericRpcHandler]:
    _describe_v1()
    info = grpc.stream_stream_rpc_method_handler(
        reflection.aio.ReflectionServicer((*services, *_SERVICES)).ServerReflectionInfo,
        reflection_pb2.ServerReflectionRequest.FromString,
        reflection_pb2.ServerReflectionResponse.SerializeToString,
    )
    methods = {"ServerReflectionInfo": info}
    return [grpc.method_handlers_generic_handler(name, methods) for name in _SERVICES]


@cache
def _describe_v1() -> None:
    """Tools such as `grpcurl describe` fail on a service that is listed but has no descriptor."""
    alpha = descriptor_pb2.FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    alpha.ClearField("options")  # They mark the file as deprecated.
    renamed = text_format.MessageToString(alpha).replace("v1alpha", "v1")
    descriptor_pool.Default().Add(text_format.Parse(renamed, descriptor_pb2.FileDescriptorProto()))
