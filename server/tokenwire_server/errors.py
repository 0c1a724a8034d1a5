"""Why a call fails, and why the server does not start."""

from enum import Enum, auto


class Reason(Enum):
    """The stable reasons of `ErrorInfo`. Callers match on the names, so never rename one."""

    MALFORMED_REQUEST = auto()
    INVALID_FIELD = auto()
    LIMIT_EXCEEDED = auto()
    PROMPT_TOO_LONG = auto()
    TEMPLATE_REJECTED = auto()
    UNKNOWN_FIELD = auto()
    UNSUPPORTED = auto()
    UNKNOWN_MODEL = auto()
    UNKNOWN_ADAPTER = auto()
    NO_CHAT_TEMPLATE = auto()
    RESUME_MISMATCH = auto()
    RESUME_INCOMPATIBLE = auto()
    RESPONSE_TOO_LARGE = auto()
    BAD_TOKEN = auto()
    QUEUE_FULL = auto()
    READER_STALLED = auto()
    LOADING = auto()
    SHUTTING_DOWN = auto()
    ENGINE_DEAD = auto()
    JOB_FAILED = auto()
    EXTENSION_FAILED = auto()


class CallError(Exception):
    """Ends a call with a status. The message may quote the request, so it is never logged."""

    def __init__(self, reason: Reason, message: str, *, field: str = "", **facts: int) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.reason = reason
        self.description = message
        self.field = field
        self.facts = facts


def overloaded(message: str, retry_seconds: float) -> CallError:
    return CallError(Reason.QUEUE_FULL, message, retry_ms=round(retry_seconds * 1000))


def invalid(field: str, message: str) -> CallError:
    return CallError(Reason.INVALID_FIELD, message, field=field)


class StartupError(Exception):
    """The server cannot run as configured. The message is one line with the cause and the cure."""
