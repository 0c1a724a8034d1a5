"""Why a call fails, and why the server does not start."""

from enum import Enum, StrEnum, auto
from typing import Any, Self


class Reason(Enum):
    """Why a call failed. Callers match on these names, so none may ever change."""

    status: str  # The name of a canonical code in `google.rpc.Code`, for an API to translate.

    def __new__(cls, status: str) -> Self:
        member = object.__new__(cls)
        member._value_, member.status = len(cls.__members__), status
        return member

    MALFORMED_REQUEST = "INVALID_ARGUMENT"
    INVALID_FIELD = "INVALID_ARGUMENT"
    LIMIT_EXCEEDED = "INVALID_ARGUMENT"
    PROMPT_TOO_LONG = "INVALID_ARGUMENT"
    TEMPLATE_REJECTED = "INVALID_ARGUMENT"
    UNKNOWN_FIELD = "UNIMPLEMENTED"
    UNSUPPORTED = "UNIMPLEMENTED"
    UNKNOWN_MODEL = "NOT_FOUND"
    UNKNOWN_ADAPTER = "NOT_FOUND"
    UNKNOWN_ROUTE = "NOT_FOUND"
    NO_CHAT_TEMPLATE = "FAILED_PRECONDITION"
    RESUME_MISMATCH = "FAILED_PRECONDITION"
    RESUME_INCOMPATIBLE = "FAILED_PRECONDITION"
    SCHEMA_VIOLATED = "FAILED_PRECONDITION"
    RESPONSE_TOO_LARGE = "OUT_OF_RANGE"
    BAD_TOKEN = "UNAUTHENTICATED"
    UNKNOWN_CALLER = "UNAUTHENTICATED"
    BAD_ORIGIN = "PERMISSION_DENIED"
    QUEUE_FULL = "RESOURCE_EXHAUSTED"
    RATE_LIMITED = "RESOURCE_EXHAUSTED"
    READER_STALLED = "ABORTED"
    LOADING = "UNAVAILABLE"
    SHUTTING_DOWN = "UNAVAILABLE"
    ENGINE_DEAD = "UNAVAILABLE"
    OUT_OF_MEMORY = "UNAVAILABLE"
    JOB_FAILED = "INTERNAL"
    EXTENSION_FAILED = "INTERNAL"


class Retry(StrEnum):
    """Whether a call that a replica failed may be sent to another. Every layer goes by this."""

    SAFE = auto()  # The request did no harm, so any layer may send it again.
    ONCE = auto()  # It may have killed the engine. The caller alone may give it one more try.
    NEVER = auto()  # It may have killed the engine, and has already had that try.


_REPLICA_NOT_READY = {
    Reason.LOADING,
    Reason.SHUTTING_DOWN,
    Reason.QUEUE_FULL,
    Reason.OUT_OF_MEMORY,
    Reason.ENGINE_DEAD,
}


class CallError(Exception):
    """It ends a call with a status. The message may quote the request, so it is never logged."""

    def __init__(self, reason: Reason, message: str, *, field: str = "", **metadata: Any) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.reason = reason
        self.description = message
        self.field = field
        self.metadata = metadata

    def retry(self, *, reached_engine: bool, retried: bool) -> Retry | None:
        """Return `None` if the request is at fault. `retried` tells of an earlier attempt."""
        if self.reason is Reason.ENGINE_DEAD and reached_engine:
            return Retry.NEVER if retried else Retry.ONCE
        return Retry.SAFE if self.reason in _REPLICA_NOT_READY else None


def overloaded(message: str, retry_seconds: float) -> CallError:
    return CallError(Reason.QUEUE_FULL, message, retry_ms=round(retry_seconds * 1000))


def invalid(field: str, message: str) -> CallError:
    return CallError(Reason.INVALID_FIELD, message, field=field)


class StartupError(Exception):
    """The server cannot run as configured. The message is one line with the cause and a hint."""
