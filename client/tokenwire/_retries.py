"""Decide whether, and after what pause, a call is tried again. Nothing here does I/O."""

import random
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenwire._errors import TokenwireError
from tokenwire._failures import Failure, classify

# These are the first and the longest pause, in seconds. The next replica can be asked soon, but a
# restart or a full queue takes time.
SHORT_PAUSES = (0.02, 0.25)
LONG_PAUSES = (0.1, 5.0)
# Under load each retry picks its replica by chance, so it takes many to be sure of a good one.
_NEW_CALL_RETRIES = 20
_FULL_QUEUE_RETRIES = 8
_THROTTLE_TOKENS = 100
_TOKENS_FOR_SUCCESS = 0.1


class Throttle:
    """A token bucket for retries after `QUEUE_FULL`.

    A call that finds room gives its tokens back, so only an overload of all replicas empties it.
    """

    def __init__(self) -> None:
        self._tokens: float = _THROTTLE_TOKENS
        self._lock = threading.Lock()

    def take(self) -> bool:
        with self._lock:
            granted = self._tokens >= 1
            self._tokens -= granted
        return granted

    def give(self, tokens: float) -> None:
        with self._lock:
            self._tokens = min(self._tokens + tokens, _THROTTLE_TOKENS)


@dataclass(frozen=True)
class RetryPolicy:
    """What all calls of one client share."""

    resume_attempts: int
    has_replicas: bool
    wait_for_room: bool
    throttle: Throttle = field(default_factory=Throttle)


class Attempts:
    """The tries of one call."""

    def __init__(self, policy: RetryPolicy, timeout: float | None) -> None:
        self._policy = policy
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._short_pauses, self._long_pauses = _backoff(*SHORT_PAUSES), _backoff(*LONG_PAUSES)
        self._retries = self._resumes = self._tokens_taken = 0
        self._begun = self._answered = self._displaced = False
        self._suspect: TokenwireError | None = None

    @property
    def timeout(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    def answered(self) -> None:
        """Note that a message has arrived."""
        if not self._answered:
            self._policy.throttle.give(self._tokens_taken + _TOKENS_FOR_SUCCESS)
            self._begun, self._answered, self._tokens_taken = True, True, 0
            self._long_pauses = _backoff(*LONG_PAUSES)

    def pause_after(self, error: TokenwireError) -> float:
        """Return how long to wait before the next try, or raise if there is to be none."""
        failure = classify(error, answered=self._answered)
        self._answered = False
        self._displaced |= failure in (Failure.SUSPECT, Failure.EVICTED)
        if pauses := self._spend_attempt(failure, error):
            asked = int(error.metadata.get("retry_ms", 0)) / 1000
            pause = max(next(pauses), asked) * random.uniform(1, 1.4)
            if (timeout := self.timeout) is None or pause < timeout:
                return pause
        # How the server was lost says more than that it is still away.
        raise self._suspect if self._suspect and failure is Failure.UNREACHED else error

    def _spend_attempt(self, failure: Failure, error: TokenwireError) -> Iterator[float] | None:
        """Return the pauses that suit the next try, or `None` if the call has no right to one."""
        if failure is Failure.FINAL or (failure is Failure.SUSPECT and self._suspect):
            return None
        if failure is Failure.FULL and self._policy.wait_for_room:
            return self._long_pauses
        if failure is Failure.SUSPECT:
            self._suspect = error
        elif not self._begun:
            return self._short_pauses if self._may_try_elsewhere(failure) else None
        self._resumes += 1
        if self._resumes > self._policy.resume_attempts:
            return None
        return self._short_pauses if failure is Failure.UNFIT else self._long_pauses

    def _may_try_elsewhere(self, failure: Failure) -> bool:
        self._retries += 1
        has_chance = self._policy.has_replicas and failure is not Failure.UNFIT
        if not has_chance or self._retries > _NEW_CALL_RETRIES:
            return False
        if failure is not Failure.FULL or self._displaced:
            return True
        self._tokens_taken += 1
        return self._tokens_taken <= _FULL_QUEUE_RETRIES and self._policy.throttle.take()


def _backoff(pause: float, longest: float) -> Iterator[float]:
    while True:
        yield pause
        pause = min(pause * 2, longest)
