"""One grammar, and the thread that takes its answers' questions to its worker.

A worker holds nothing that cannot be rebuilt from the grammar and an answer's tokens. So it can be
killed for one answer's fault, and the others go on in the next.
"""

import copy
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tokenwire_backends.errors import ConstraintFailed, JobFailed
from tokenwire_server.constraints.limits import CALL_SECONDS, TOKEN_SECONDS
from tokenwire_server.constraints.matcher import START, Lookahead
from tokenwire_server.constraints.worker import ForkServer, Worker, WorkerLost
from tokenwire_server.core.workers import current_tenant
from tokenwire_server.schemas.validator import Violation

log = logging.getLogger(__name__)

T = TypeVar("T")

# A worker that has grown by more than this is closed once it has been idle for that long.
_IDLE_BYTES = 16 * 2**20
_IDLE_SECONDS = 2
_TOKENS_PER_CALL = 256
# A refusal expires, since a busy or short-of-memory machine may have had its part in it.
_REFUSAL_SECONDS = 10
_SLOW_COMPILATION = f"compiling it takes more than the limit of {CALL_SECONDS:g} s of CPU time"
_SLOW_MASKS = (
    f"its masks take more than the limit of {CALL_SECONDS:g} s of CPU time for one token, or "
    f"{TOKEN_SECONDS:g} s on average; make it less ambiguous"
)
_SLOW_CHECK = f"checking the answer takes more than the limit of {CALL_SECONDS:g} s of CPU time"


@dataclass(slots=True)
class Budget:
    """The CPU time that a request has left for its masks, or for its checks. Each adds to it."""

    seconds: float = CALL_SECONDS


@dataclass(frozen=True, slots=True)
class Position:
    """The matcher that has consumed the first `length` tokens of an answer."""

    length: int
    lookahead: Lookahead
    matcher: int
    # The worker's list of matchers to forget also tells which worker holds this one.
    released: deque[int]

    def __del__(self) -> None:
        if self.matcher != START:
            self.released.append(self.matcher)


class CompiledGrammar:
    """Its methods never block, and threads may share it. Cancelling a future stops its work."""

    def __init__(self, lark: str, schemas: Mapping[str, str], forks: ForkServer) -> None:
        self.lark, self._schemas, self._forks = lark, schemas, forks
        self._tenant = current_tenant()  # Its costly calls take this tenant's turns.
        self._jobs: deque[tuple[Future[Any], Callable[[Future[Any]], Any]]] = deque()
        self._changed = threading.Condition()
        self._has_thread, self._cached = False, True
        # What follows belongs to the thread.
        self._worker: Worker | None = None
        self._released = deque[int]()
        self._matcher_ids = itertools.count(START + 1)
        self._start: Position | None = None
        self._refusal, self._refused_until = ConstraintFailed(""), 0.0

    def start(self) -> Future[Position]:
        """Give the position before an answer's first token, or raise `ConstraintFailed`."""
        if not self._start:
            return self._submit(self._first_compilation)
        done = Future[Position]()
        done.set_result(self._start)
        return done

    def advance(self, known: Position, tokens: Sequence[int], budget: Budget) -> Future[Position]:
        """Give the position after `tokens`, which are the whole answer so far and may grow."""
        return self._submit(partial(self._advance, known, tokens, len(tokens), budget))

    def validate(
        self, texts: Sequence[tuple[str, str]], budget: Budget
    ) -> Future[Violation | None]:
        return self._submit(partial(self._validate, texts, budget))

    def evict(self) -> None:
        """From now on, keep a worker only while answers are using it."""
        with self._changed:
            self._cached = False
            self._changed.notify()

    def _submit(self, work: Callable[[Future[T]], T]) -> Future[T]:
        job = Future[T]()
        with self._changed:
            self._jobs.append((job, work))
            self._changed.notify()
            if not self._has_thread:
                try:
                    threading.Thread(target=self._serve, name="grammar", daemon=True).start()
                    self._has_thread = True
                except RuntimeError as error:
                    self._fail_jobs(JobFailed(f"a grammar's thread could not start: {error}"))
        return job

    def _fail_jobs(self, failure: JobFailed) -> None:
        while self._jobs:
            with suppress(InvalidStateError):  # It was cancelled.
                self._jobs.popleft()[0].set_exception(copy.copy(failure))

    # What follows runs on the grammar's thread.

    def _serve(self) -> None:
        """If the thread dies, its jobs fail, and the next job starts a new thread and worker."""
        try:
            while self._wait_for_job():
                job, work = self._jobs[0]
                if not job.cancelled():
                    _resolve(job, partial(work, job))
                self._jobs.popleft()
        except BaseException as error:
            # Only the system's own errors are sure not to quote the grammar.
            cause = error if isinstance(error, OSError) else type(error).__name__
            failure = JobFailed(f"a grammar's thread died: {cause}")
            log.error("%s", failure)
            with self._changed:
                self._has_thread = False
                self._fail_jobs(failure)
                self._close_worker()

    def _wait_for_job(self) -> bool:
        with self._changed:
            if self._worker and not self._jobs:
                self._changed.wait(_IDLE_SECONDS)
            if self._worker and not self._jobs and self._worker.grown_bytes < _IDLE_BYTES:
                self._changed.wait_for(lambda: self._jobs or not self._cached)
            if not self._jobs:
                self._close_worker()
                self._has_thread = False
            return self._has_thread

    def _first_compilation(self, job: Future[Position]) -> Position:
        """Requests that came together share one compilation, or one refusal."""
        if self._start:
            return self._start
        if time.monotonic() >= self._refused_until:
            try:
                with suppress(WorkerLost):  # Something else may have killed the worker.
                    return self._compile(job)
                return self._compile(job)
            except ConstraintFailed as failure:
                self._refusal, self._refused_until = failure, time.monotonic() + _REFUSAL_SECONDS
        raise copy.copy(self._refusal)

    def _compile(self, job: Future[Any]) -> Position:
        """Start a worker."""
        self._worker, self._released = Worker(self._forks, self._tenant), deque()
        try:
            lookahead = self._call("compile", [self.lark], CALL_SECONDS, _SLOW_COMPILATION, job)
            if self._schemas:
                self._call("load", [self._schemas], CALL_SECONDS, _SLOW_COMPILATION, job)
        except ConstraintFailed:
            self._close_worker()
            raise
        self._start = Position(0, lookahead, START, self._released)
        return self._start

    def _advance(
        self,
        known: Position,
        tokens: Sequence[int],
        end: int,
        budget: Budget,
        job: Future[Position],
    ) -> Position:
        if self._worker and self._start:
            # Other answers may have used up its memory, or something else may have killed it.
            with suppress(WorkerLost):
                held = known if known.released is self._released else self._start
                return self._follow(held, tokens, end, budget, job)
        return self._follow(self._compile(job), tokens, end, budget, job)

    def _follow(
        self,
        known: Position,
        tokens: Sequence[int],
        end: int,
        budget: Budget,
        job: Future[Position],
    ) -> Position:
        assert self._worker
        worker = self._worker
        while known.length < end:
            new = tokens[known.length : min(known.length + _TOKENS_PER_CALL, end)]
            budget.seconds = min(budget.seconds + TOKEN_SECONDS * len(new), CALL_SECONDS)
            released = [self._released.popleft() for _ in range(len(self._released))]
            matcher, started = next(self._matcher_ids), worker.cpu_seconds
            arguments = [known.matcher, new, known.length, matcher, released]
            lookahead = self._call("advance", arguments, budget.seconds, _SLOW_MASKS, job)
            budget.seconds -= worker.cpu_seconds - started
            known = Position(known.length + len(new), lookahead, matcher, self._released)
        return known

    def _validate(
        self, texts: Sequence[tuple[str, str]], budget: Budget, job: Future[Any]
    ) -> Violation | None:
        def validate() -> Violation | None:
            assert self._worker
            worker, started = self._worker, self._worker.cpu_seconds
            verdict: Violation | None = self._call(
                "validate", [texts], budget.seconds, _SLOW_CHECK, job
            )
            budget.seconds -= worker.cpu_seconds - started
            return verdict

        budget.seconds = min(budget.seconds + TOKEN_SECONDS, CALL_SECONDS)
        if self._worker:
            with suppress(WorkerLost):
                return validate()
        self._compile(job)
        return validate()

    def _call(
        self, method: str, arguments: list[Any], seconds: float, too_slow: str, job: Future[Any]
    ) -> Any:
        assert self._worker
        try:
            return self._worker.call(method, arguments, seconds, job)
        except TimeoutError:
            self._close_worker()
            raise ConstraintFailed(too_slow, limit_exceeded=True) from None
        except Exception as error:
            # The matchers share a lexer, which is of no use once it has passed a limit.
            if not isinstance(error, ConstraintFailed) or error.limit_exceeded:
                self._close_worker()
            raise

    def _close_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            with suppress(OSError):  # A worker that cannot be killed ends when its socket closes.
                worker.close()


def _resolve(job: Future[T], work: Callable[[], T]) -> None:
    """A job stays pending while it runs, so that it can still be cancelled."""
    with suppress(InvalidStateError):
        try:
            result = work()
        except OSError as error:
            job.set_exception(JobFailed(f"a grammar's worker could not be used: {error}"))
        except Exception as error:
            job.set_exception(error)
        else:
            job.set_result(result)
