"""The one place where an error becomes a gRPC status."""

from datetime import timedelta
from typing import Any, NoReturn, TypeAlias

import grpc
from google.rpc import code_pb2, error_details_pb2, status_pb2
from grpc_status import rpc_status

from tokenwire_server.core.errors import CallError

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_DOMAIN = "tokenwire"
# A message may quote a long value, and clients drop trailers above 8 KiB along with the status.
_MESSAGE_BYTES = 768


async def abort(context: Context, error: CallError, *trailers: tuple[str, Any]) -> NoReturn:
    status = status_pb2.Status(code=code_pb2.Code.Value(error.reason.status))
    status.message = _shorten(str(error))
    metadata = {name: str(value) for name, value in error.metadata.items()}
    info = error_details_pb2.ErrorInfo(reason=error.reason.name, domain=_DOMAIN, metadata=metadata)
    status.details.add().Pack(info)
    if error.field:
        violation = {"field": error.field, "description": _shorten(error.description)}
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
    if retry_ms := error.metadata.get("retry_ms"):
        retry = error_details_pb2.RetryInfo(retry_delay=timedelta(milliseconds=retry_ms))
        status.details.add().Pack(retry)
        trailers += (("grpc-retry-pushback-ms", str(retry_ms)),)
    code, message, details = rpc_status.to_status(status)
    await context.abort(code, message, (*trailers, ("tokenwire-error", info.reason), *details))


def _shorten(text: str) -> str:
    encoded = text.encode(errors="replace")
    cut = encoded[:_MESSAGE_BYTES].decode(errors="ignore")
    return cut if len(encoded) <= _MESSAGE_BYTES else f"{cut}..."
