"""The one place where an error becomes a gRPC status."""

from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn, TypeAlias

import grpc
from google.rpc import code_pb2, error_details_pb2, status_pb2
from grpc_status import rpc_status

from tokenwire_server.core.errors import CallError, Retry

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_DOMAIN = "tokenwire"
# A message may quote a long value, and clients drop trailers above 8 KiB along with the status.
_MESSAGE_BYTES = 768


async def abort(
    context: Context, error: CallError, *trailers: tuple[str, Any], reached_engine: bool = False
) -> NoReturn:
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
    if verdict := error.retry(reached_engine=reached_engine, retried=_was_retried(context)):
        trailers += (("tokenwire-retry", verdict.value),)
    if verdict is Retry.NEVER:
        # Neither gRPC nor a proxy retries a call that has had headers, whatever its policy says.
        with suppress(grpc.aio.UsageError):  # They went out with an earlier message.
            await context.send_initial_metadata(())
    code, message, details = rpc_status.to_status(status)
    await context.abort(code, message, (*trailers, ("tokenwire-error", info.reason), *details))


def _was_retried(context: Context) -> bool:
    """Tell whether a retry policy of gRPC or Envoy has sent this call before.

    Such a policy cannot tell why the earlier attempt failed, so it may have killed an engine too.
    """
    headers = dict(context.invocation_metadata() or ())
    by_envoy = headers.get("x-envoy-attempt-count", "1") != "1"
    return by_envoy or "grpc-previous-rpc-attempts" in headers


def _shorten(text: str) -> str:
    encoded = text.encode(errors="replace")
    cut = encoded[:_MESSAGE_BYTES].decode(errors="ignore")
    return cut if len(encoded) <= _MESSAGE_BYTES else f"{cut}..."
