"""The threads on which requests are decoded and preprocessed, away from the event loop.

A thread cannot be interrupted, so its work cooperates: a long loop calls `raise_if_cancelled`, and
whatever blocks goes through `wait_for`. Both end the work if its caller has gone.

A thread runs only while it holds a permit, since each one competes with the engine for the GIL.
Small requests, large ones and slow work have separate permits, so none waits for another kind.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, NoReturn, TypeVar, cast

from tokenwire_backends.runtime.cores import SlowWork
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, overloaded
from tokenwire_server.core.fair_share import FairQuota, FairSemaphore, Permit
from tokenwire_server.core.tenants import ANONYMOUS, Tenant

T = TypeVar("T")

RETRY_SECONDS = 1
MAX_PAUSED_THREADS = 128
_MAX_SMALL_BYTES, _SMALL_PERMITS = 64 * 2**10, 4
_BYTES_OF_A_CALL = 16 * 2**10  # The transport and the handler hold about this much for each.
_TIME_SLICE_SECONDS = 0.05  # Work that needs more CPU time is slow. Tenants alternate by slice.
_CHECK_SECONDS = 0.0005  # Reading a thread's CPU time is a system call, so it is done this seldom.
_BRIEF_SECONDS = 0.25  # Slow work that has taken less goes before its tenant's other slow work.
# A large request waits in its decoded form, so it joins the slow work only behind as many others
# as would hold this much at its own size, or behind one.
_MAX_BYTES_AHEAD_OF_LARGE = 4 * 2**20
# Work keeps its permit through this much waiting in all, so a burst of quick waits pauses nothing.
_MAX_UNPAUSED_WAIT_SECONDS = 0.01

_this_thread = threading.local()


def raise_if_cancelled() -> None:
    """Raise if the caller has gone or the work is over its time limit. Slow work may pause here."""
    if task := getattr(_this_thread, "task", None):
        task.raise_if_cancelled()


def wait_for(future: Future[T], timeout: float | None = None) -> T:
    """Return a future's result, and let other requests run meanwhile. It may raise `TimeoutError`.

    The future is cancelled if its result is no longer wanted.
    """
    try:
        if task := getattr(_this_thread, "task", None):
            task.wait(future, timeout)
        return future.result(0 if task else timeout)
    finally:
        future.cancel()


def current_tenant() -> str:
    """Return the id of the tenant for which this thread works."""
    task: _Task[Any] | None = getattr(_this_thread, "task", None)
    return task.tenant if task else ANONYMOUS.id


class Workers:
    """A bounded executor that tenants share fairly."""

    def __init__(self) -> None:
        self.small, self.large, self.slow = map(FairSemaphore, (_SMALL_PERMITS, 1, 1))
        self.paused_threads = FairQuota(MAX_PAUSED_THREADS)
        self._backlogs = {
            each: FairQuota(limits.BACKLOG_BYTES) for each in (self.small, self.large)
        }
        threads = _SMALL_PERMITS + 1 + self.paused_threads.capacity
        self._threads = ThreadPoolExecutor(threads, "request")

    async def run(self, work: Callable[[], T], size: int, tenant: Tenant, arrived: float) -> T:
        """Do the work on a request of `size` bytes, or raise `QUEUE_FULL`.

        A tenant's oldest call goes first, so that a request does not wait in its decoded form.
        """
        semaphore = self.small if size <= _MAX_SMALL_BYTES else self.large
        backlog, held_bytes = self._backlogs[semaphore], size + _BYTES_OF_A_CALL
        if not backlog.acquire(tenant.id, held_bytes):
            raise overloaded("too many requests wait to be read", RETRY_SECONDS)
        task = _Task(self, work, size, tenant.id, semaphore)
        permit = semaphore.request(tenant.id, arrived)
        permit.add_done_callback(lambda done: self._threads.submit(task.run, cast(Permit, done)))
        try:
            return await asyncio.wrap_future(task.result)
        finally:
            task.cancel()
            semaphore.withdraw(permit)
            backlog.release(tenant.id, held_bytes)


class _Task(Generic[T]):
    """A piece of work, with its cancellation token and the permit that it runs under."""

    def __init__(
        self,
        workers: Workers,
        work: Callable[[], T],
        size: int,
        tenant: str,
        semaphore: FairSemaphore,
    ) -> None:
        self.tenant, self.result, self._cancelled = tenant, Future[T](), Future[None]()
        self._workers, self._work, self._semaphore = workers, work, semaphore
        self._slice_ends, self._unpaused_wait = _TIME_SLICE_SECONDS, _MAX_UNPAUSED_WAIT_SECONDS
        self._max_ahead = max(_MAX_BYTES_AHEAD_OF_LARGE // max(size, 1), 1)
        self._has_paused, self._slow_work, self._next_check = False, SlowWork(), 0.0

    def cancel(self) -> None:
        self._cancelled.set_result(None)
        self._work = _cancelled_work  # An error's traceback keeps the task, but not its request.

    def run(self, permit: Permit) -> None:
        with suppress(InvalidStateError):  # The result is cancelled if its caller has gone.
            try:
                self.result.set_result(self._run_with(permit))
            except BaseException as error:
                self.result.set_exception(error)

    def raise_if_cancelled(self) -> None:
        if self._cancelled.done():
            raise CancelledError
        if (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + _CHECK_SECONDS
        if (spent := time.thread_time() - self._started) > (limit := limits.PREPROCESS_SECONDS):
            message = f"reading this request takes more than the limit of {limit} s of CPU time"
            raise CallError(Reason.LIMIT_EXCEEDED, message, limit=limit)
        if spent > self._slice_ends:
            self._slice_ends, slow = spent + _TIME_SLICE_SECONDS, self._workers.slow
            stays = self._semaphore is self._workers.large and slow.waiting > self._max_ahead
            self._count_as_paused()
            self._queue_for(self._semaphore if stays else slow)
        if spent > _TIME_SLICE_SECONDS:
            self._slow_work.start()
            if seconds := self._slow_work.rest_seconds():
                time.sleep(seconds)

    def wait(self, future: Future[Any], timeout: float | None) -> None:
        deadline = time.monotonic() + self._unpaused_wait
        self._block(future, self._unpaused_wait)
        self._unpaused_wait = max(deadline - time.monotonic(), 0)
        if not future.done():
            self._count_as_paused()
            self._release()
            self._block(future, timeout)
            self._queue_for(self._semaphore)
        self.raise_if_cancelled()

    def _run_with(self, permit: Permit) -> T:
        """The permit is released before the result is out, so that the prefill has every core."""
        _this_thread.task, self._permit, self._started = self, permit, time.thread_time()
        self._arrived = permit.arrived
        try:
            return self._work()
        finally:
            _this_thread.task = None
            self._release()
            del self._permit  # Its callback refers to this task.
            if self._has_paused:
                self._workers.paused_threads.release(self.tenant)

    def _count_as_paused(self) -> None:
        """A thread without a permit needs a place in the quota, which it keeps to its end."""
        if not (self._has_paused or self._workers.paused_threads.acquire(self.tenant)):
            raise overloaded("too many requests wait for slow work", RETRY_SECONDS)
        self._has_paused = True

    def _queue_for(self, semaphore: FairSemaphore) -> None:
        is_brief = time.thread_time() - self._started < _BRIEF_SECONDS
        goes_first = is_brief and semaphore is self._workers.slow
        # The request comes before the release, or the tenant's own newer work would overtake it.
        permit = semaphore.request(self.tenant, -math.inf if goes_first else self._arrived)
        self._release()
        self._semaphore, self._permit = semaphore, permit
        self._block(permit, None)

    def _release(self) -> None:
        self._slow_work.stop()
        self._semaphore.release(self._permit)

    def _block(self, future: Future[Any], timeout: float | None) -> None:
        futures.wait([future, self._cancelled], timeout, futures.FIRST_COMPLETED)
        if self._cancelled.done():
            raise CancelledError


def _cancelled_work() -> NoReturn:
    raise CancelledError
