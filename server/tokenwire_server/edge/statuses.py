"""The one place where an error becomes a gRPC status."""

from typing import Any, NoReturn, TypeAlias

import grpc
from google.rpc import error_details_pb2, status_pb2

from tokenwire_server.errors import CallError, Reason

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_DOMAIN = "tokenwire"
# A message may quote a long value, and clients drop trailers above 8 KiB along with the status.
_MESSAGE_BYTES = 768

CODES = {
    Reason.MALFORMED_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.INVALID_FIELD: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.LIMIT_EXCEEDED: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.PROMPT_TOO_LONG: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.TEMPLATE_REJECTED: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.UNKNOWN_FIELD: grpc.StatusCode.UNIMPLEMENTED,
    Reason.UNSUPPORTED: grpc.StatusCode.UNIMPLEMENTED,
    Reason.UNKNOWN_ADAPTER: grpc.StatusCode.NOT_FOUND,
    Reason.UNKNOWN_MODEL: grpc.StatusCode.NOT_FOUND,
    Reason.NO_CHAT_TEMPLATE: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.RESUME_MISMATCH: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.RESUME_INCOMPATIBLE: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.RESPONSE_TOO_LARGE: grpc.StatusCode.OUT_OF_RANGE,
    Reason.BAD_TOKEN: grpc.StatusCode.UNAUTHENTICATED,
    Reason.QUEUE_FULL: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.READER_STALLED: grpc.StatusCode.ABORTED,
    Reason.LOADING: grpc.StatusCode.UNAVAILABLE,
    Reason.SHUTTING_DOWN: grpc.StatusCode.UNAVAILABLE,
    Reason.ENGINE_DEAD: grpc.StatusCode.UNAVAILABLE,
    Reason.JOB_FAILED: grpc.StatusCode.INTERNAL,
    Reason.EXTENSION_FAILED: grpc.StatusCode.INTERNAL,
}


async def abort(context: Context, error: CallError, *trailers: tuple[str, Any]) -> NoReturn:
    code, message = CODES[error.reason], _shorten(str(error))
    status = status_pb2.Status(code=code.value[0], message=message)
    metadata = {name: str(value) for name, value in error.facts.items()}
    status.details.add().Pack(
        error_details_pb2.ErrorInfo(reason=error.reason.name, domain=_DOMAIN, metadata=metadata)
    )
    if error.field:
        violation = {"field": error.field, "description": _shorten(error.description)}
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
    if retry_ms := error.facts.get("retry_ms"):
        retry = error_details_pb2.RetryInfo()
        retry.retry_delay.FromMilliseconds(retry_ms)
        status.details.add().Pack(retry)
        trailers += (("grpc-retry-pushback-ms", str(retry_ms)),)
    trailers += (
        ("tokenwire-error", error.reason.name),
        ("grpc-status-details-bin", status.SerializeToString()),
    )
    await context.abort(code, message, trailers)


def _shorten(text: str) -> str:
    encoded = text.encode(errors="replace")
    cut = encoded[:_MESSAGE_BYTES].decode(errors="ignore")
    return cut if len(encoded) <= _MESSAGE_BYTES else f"{cut}..."
