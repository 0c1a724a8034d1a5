"""The ways in which a backend fails."""

import re
import textwrap

_CAUSE_CHARACTERS = 300
# Native libraries report a failed allocation only in words.
_FAILED_ALLOCATION = re.compile(
    r"out of memory|can(no|')t allocate memory|insufficient memory|bad_alloc", re.IGNORECASE
)


class LoadError(Exception):
    """The model cannot be served. The message is one line that gives the cause and a hint."""


class NeedsLlamaCpp(LoadError):
    """Our kernels cannot serve a GGUF model, and llama.cpp may. The argument says why."""

    def __str__(self) -> str:
        what = f"the transformers backend cannot serve this file, since {self.args[0]}"
        return f"{what}; use --backend llama-cpp"


class JobFailed(Exception):
    """One job failed. The engine and the other jobs are fine.

    The message is logged, so it must not quote the job. Other errors' messages are not logged.
    """


class ConstraintFailed(JobFailed):
    """The caller's grammar is at fault. The message may quote it, and goes to the caller alone."""

    def __init__(self, message: str, limit_exceeded: bool = False) -> None:
        super().__init__(message)
        self.limit_exceeded = limit_exceeded


class Unsupported(Exception):
    """A job holds a valid value that this engine does not support.

    `field` names the request field that holds the value.
    """

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class EngineDead(Exception):
    """The engine can serve no job, now or later."""


def job_failure(cause: Exception) -> JobFailed:
    if isinstance(cause, ConstraintFailed):
        return cause
    failure = JobFailed("a step failed")  # The cause's own message may quote a token.
    failure.__cause__ = cause
    return failure


def causes(error: BaseException) -> list[BaseException]:
    """Return an error and those that led to it, the earliest last."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def is_failed_allocation(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_FAILED_ALLOCATION.search(str(error)))


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, to quote in a `LoadError`.

    If that line only introduces the cause, the start of the rest is joined to it.
    """
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    if first.rstrip().endswith(":"):
        first += " " + textwrap.shorten(" ".join(rest), _CAUSE_CHARACTERS)
    return first.strip().rstrip(".")
