"""The errors for a failed call and for an answer that cannot be parsed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from tokenwire.v1 import generation_pb2 as pb


class TokenwireError(Exception):
    """A call ended with a status other than OK.

    `code` is that status. `reason` is the server's stable reason, such as `PROMPT_TOO_LONG`, and is
    empty if the failure came from the connection or a deadline. `field` names the request field at
    fault, if there is one. `metadata` holds the reason's figures, such as `context_length`.
    """

    _verdict = ""  # It is the trailer `tokenwire-retry`, which only the client's own loop may obey.

    def __init__(
        self,
        code: grpc.StatusCode,
        message: str,
        reason: str = "",
        field: str = "",
        metadata: dict[str, str] | None = None,
    ) -> None:
        super().__init__(code, message, reason, field, metadata)
        self.code = code
        self.message = message
        self.reason = reason
        self.field = field
        self.metadata = metadata or {}

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class IncompleteAnswer(ValueError):
    """An answer that was to be parsed did not end with EOS. `text` is what there is of it."""

    def __init__(self, finish_reason: pb.FinishReason, text: str) -> None:
        super().__init__(finish_reason, text)
        self.finish_reason = finish_reason
        self.text = text

    def __str__(self) -> str:
        reason = pb.FinishReason.Name(self.finish_reason)
        return f"the answer is not a whole JSON value: it ended with {reason}"


def client_closed() -> TokenwireError:
    error = TokenwireError(grpc.StatusCode.CANCELLED, "the client is closed")
    error._verdict = "never"
    return error


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _translate(error) from None


def _translate(error: Any) -> TokenwireError:
    # These are imported late, so that a program that meets no error does not pay for them.
    from google.rpc import error_details_pb2, status_pb2

    trailers = {key: value for key, value in error.trailing_metadata() or ()}  # noqa: C416
    info, bad_request = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    for detail in status_pb2.Status.FromString(
        trailers.get("grpc-status-details-bin", b"")
    ).details:
        detail.Unpack(info)
        detail.Unpack(bad_request)
    field = next((violation.field for violation in bad_request.field_violations), "")
    message, reason = error.details() or "", trailers.get("tokenwire-error", "")
    translated = TokenwireError(error.code(), message, reason, field, dict(info.metadata))
    translated._verdict = trailers.get("tokenwire-retry", "")
    return translated
