"""The ways in which a backend fails."""


class LoadError(Exception):
    """The model cannot be served. The message is one line that names the cause and the cure."""


class JobFailed(Exception):
    """One job failed. The engine and the other jobs are fine.

    The message is logged, so it must not quote the job. That of any other error is not.
    """


class Unsupported(Exception):
    """A job holds a value that is valid, but beyond this engine. `field` is the request's."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class EngineDead(Exception):
    """The engine can serve no job, now or later."""


def job_failure(cause: Exception) -> JobFailed:
    failure = JobFailed("a step failed")  # The cause's own message may quote a token.
    failure.__cause__ = cause
    return failure


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit in a `LoadError`."""
    lines = str(error).strip().splitlines()
    return lines[0].strip().rstrip(".") if lines else type(error).__name__
