"""Tell from a failure what became of the request. `docs/retries.md` states these rules."""

import re
from enum import Enum, auto

import grpc

from tokenwire._errors import TokenwireError


class Failure(Enum):
    FINAL = auto()  # Another try would fail too, or would do harm.
    SUSPECT = auto()  # The request may have killed its replica.
    UNREACHED = auto()  # No replica has seen the request.
    NOT_READY = auto()
    EVICTED = auto()  # The replica is leaving, through no fault of this request.
    FULL = auto()
    UNFIT = auto()  # This replica lacks something that another one may have.


_REFUSALS = {"LOADING": Failure.NOT_READY, "QUEUE_FULL": Failure.FULL}
_UNFIT = {"RESUME_INCOMPATIBLE", "UNSUPPORTED", "UNKNOWN_FIELD", "UNKNOWN_MODEL", "UNKNOWN_ADAPTER"}
_BROKEN = {grpc.StatusCode[name] for name in ("UNAVAILABLE", "INTERNAL", "UNKNOWN", "CANCELLED")}
# gRPC and Envoy say only in words that a request was never sent. Words that are not known here make
# a failure suspect, which is the safe side.
_UNRESOLVED = re.compile("errors resolving|DNS resolution failed|empty address list")
_UNCONNECTED = re.compile(
    "failed to connect to all|connections to all backends failing|no healthy upstream"
    "|reset reason: ((local |remote )?(connection failure|refused stream)|connection timeout"
    "|overflow)"
)


def classify(error: TokenwireError, *, answered: bool) -> Failure:
    """`answered` tells whether a message came before the failure, in the same try."""
    if error._verdict == "never":
        return Failure.FINAL
    if error._verdict == "safe":
        return _REFUSALS.get(error.reason, Failure.EVICTED)
    if error._verdict == "once":
        return Failure.SUSPECT
    if error.reason:
        return Failure.UNFIT if error.reason in _UNFIT else Failure.FINAL
    if error.code not in _BROKEN:
        return Failure.FINAL
    # gRPC cancels a call that arrives as the server exits.
    turned_away = error.code is grpc.StatusCode.CANCELLED
    unsent = turned_away or is_unresolved(error) or _UNCONNECTED.search(error.message)
    return Failure.UNREACHED if unsent and not answered else Failure.SUSPECT


def is_unresolved(error: TokenwireError) -> bool:
    return not error.reason and bool(_UNRESOLVED.search(error.message))
