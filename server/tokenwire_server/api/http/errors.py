"""The one place where an error becomes an HTTP status, headers and each API's own body."""

import math
from collections.abc import Mapping
from typing import Any

from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, Retry

_STATUSES = {
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "ABORTED": 408,
    "RESOURCE_EXHAUSTED": 429,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_OPENAI_CODES = {
    Reason.PROMPT_TOO_LONG: "context_length_exceeded",
    Reason.UNKNOWN_MODEL: "model_not_found",
    Reason.BAD_TOKEN: "invalid_api_key",
    Reason.QUEUE_FULL: "rate_limit_exceeded",
    Reason.RATE_LIMITED: "rate_limit_exceeded",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_MESSAGE_CHARACTERS = 2048  # A message may quote a long value.


def too_large() -> CallError:
    message = f"the body passes the limit of {limits.REQUEST_BYTES} bytes"
    return CallError(Reason.LIMIT_EXCEEDED, message, http_status=413)


def status_of(error: CallError) -> int:
    """What gRPC calls unimplemented is a 400, since a client would send a 5xx again."""
    usual = 422 if error.reason is Reason.SCHEMA_VIOLATED else 400
    return int(error.metadata.get("http_status") or _STATUSES.get(error.reason.status, usual))


def headers_of(error: CallError, asked: Mapping[str, str], reached_engine: bool) -> dict[str, str]:
    """`asked` holds the request's headers."""
    headers = {"tokenwire-error": error.reason.name}
    if retry_ms := error.metadata.get("retry_ms"):
        headers["retry-after"] = str(math.ceil(retry_ms / 1000))
        headers["retry-after-ms"] = str(retry_ms)
    by_sdk = asked.get("x-stainless-retry-count", "0") != "0"
    retried = by_sdk or asked.get("x-envoy-attempt-count", "1") != "1"
    if verdict := error.retry(reached_engine=reached_engine, retried=retried):
        headers["tokenwire-retry"] = verdict.value
    never_fits = error.reason is Reason.RATE_LIMITED and not retry_ms
    if verdict is Retry.NEVER or never_fits or status_of(error) == 500:
        headers["x-should-retry"] = "false"  # Both SDKs obey it.
    if error.reason is Reason.BAD_TOKEN:
        headers["www-authenticate"] = "Bearer"
    return headers


def for_openai(error: CallError) -> dict[str, Any]:
    message = _message(error)
    if error.reason is Reason.PROMPT_TOO_LONG:
        # The SDK's exception shows no code. LiteLLM looks for the first clause, and LangChain for
        # the second.
        limit = f"This model's maximum context length is {error.metadata['context_length']} tokens"
        message = f"{limit}, so the prompt is too long; {message}"
    described = {
        "message": message,
        "type": _OPENAI_TYPES.get(status_of(error), "invalid_request_error"),
        "param": error.field or None,
        "code": _OPENAI_CODES.get(error.reason, error.reason.name.lower()),
    }
    return {"error": described}


def for_anthropic(error: CallError) -> dict[str, Any]:
    message = _message(error)
    if error.reason is Reason.PROMPT_TOO_LONG:  # Its clients look for this form.
        count, most = error.metadata["prompt_tokens"], error.metadata["context_length"] - 1
        message = f"prompt is too long: {count} tokens > {most} maximum"
    kind = _ANTHROPIC_TYPES.get(status_of(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _message(error: CallError) -> str:
    text = f"{error.field}: {error.description}" if error.field else error.description
    # A template's error may quote disguised special text, which holds lone surrogates.
    return text[:_MESSAGE_CHARACTERS].encode(errors="replace").decode()
