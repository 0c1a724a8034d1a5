"""The threads on which requests are decoded and preprocessed, away from the event loop.

A thread cannot be interrupted, so work on one cooperates: a long loop calls `raise_if_cancelled`,
and whatever blocks goes through `wait_for`. Both end the work if its caller has gone.
"""

import asyncio
import heapq
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from tokenwire_backends.runtime.cores import SlowWork
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, Reason, overloaded

T = TypeVar("T")

_LARGE_REQUEST_BYTES = 64 * 2**10
_SLOW_SECONDS = 0.05  # Work that has taken this much CPU time moves to the pool for slow work.
_BYTES_OF_A_CALL = 16 * 2**10  # The transport and the handler hold about this much for each.
_RETRY_SECONDS = 1
# Work that waits keeps its turn for this long in all, which paces what it has started elsewhere.
_WAIT_IN_TURN_SECONDS = 0.01
_SMALL_TURNS, _PAUSED_THREADS, _LARGE_BEHIND_SLOW = 4, 128, 2

_this_thread = threading.local()


def raise_if_cancelled() -> None:
    """Raise if the caller has gone, or if its request has taken too long."""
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


class _Pool:
    """A few turns to run, since each running thread competes with the engine for the GIL.

    The oldest call goes first, so a request does not wait in its decoded form, which is larger.
    """

    def __init__(self, turns: int) -> None:
        self.backlog_bytes = 0  # Only the event loop uses it.
        self._free, self._lock = turns, threading.Lock()
        self._waiting: list[tuple[float, int, Future[None]]] = []
        self._order = itertools.count()

    def enter(self, arrived: float) -> Future[None]:
        """Whoever fails to cancel the future has the turn, and must `leave`."""
        turn = Future[None]()
        with self._lock:
            heapq.heappush(self._waiting, (arrived, next(self._order), turn))
        self._give_turns(0)
        return turn

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def leave(self) -> None:
        self._give_turns(1)

    def _give_turns(self, freed: int) -> None:
        given = []
        with self._lock:
            self._free += freed
            while self._free and self._waiting:
                if (turn := heapq.heappop(self._waiting)[2]).set_running_or_notify_cancel():
                    self._free -= 1
                    given.append(turn)
        for turn in given:
            turn.set_result(None)


class WorkerPools:
    """Large requests wait only for each other, and so does work that turns out to be slow."""

    def __init__(self) -> None:
        self.small, self.large, self.slow = _Pool(_SMALL_TURNS), _Pool(1), _Pool(1)
        self.paused_threads = threading.Semaphore(_PAUSED_THREADS)
        self._threads = ThreadPoolExecutor(_SMALL_TURNS + 2 + _PAUSED_THREADS, "request")

    async def run(self, work: Callable[[], T], request_bytes: int, arrived: float) -> T:
        pool = self.large if request_bytes > _LARGE_REQUEST_BYTES else self.small
        if pool.backlog_bytes >= limits.BACKLOG_BYTES:
            raise overloaded("too many requests wait to be read", _RETRY_SECONDS)
        pool.backlog_bytes += request_bytes + _BYTES_OF_A_CALL
        task, turn = _Task(self, pool, arrived, work), pool.enter(arrived)
        turn.add_done_callback(partial(self._start, task))
        try:
            result: T = await asyncio.wrap_future(task.result)
            return result
        finally:
            turn.cancel()
            task.work = lambda: None  # The pool's queue must not keep an abandoned request.
            pool.backlog_bytes -= request_bytes + _BYTES_OF_A_CALL

    def _start(self, task: "_Task", turn: Future[None]) -> None:
        if not turn.cancelled():
            self._threads.submit(task.run)


class _Task:
    """Work that has a turn while it runs. Its result stays pending, so that it can be cancelled."""

    def __init__(
        self, pools: WorkerPools, pool: _Pool, arrived: float, work: Callable[[], Any]
    ) -> None:
        self.work, self.result = work, Future[Any]()
        self._pools, self._arrived = pools, arrived
        self._pool: _Pool | None = pool  # This is the one whose turn it has.
        self._slow: SlowWork | None = None
        self._wait_in_turn = _WAIT_IN_TURN_SECONDS
        woken = self._woken = threading.Event()
        self._wake = lambda _: woken.set()  # A method would tie the result into a reference cycle.

    def run(self) -> None:
        self.result.add_done_callback(self._wake)
        with suppress(InvalidStateError):
            try:
                self.result.set_result(self._work_in_turn())
            except Exception as error:
                self.result.set_exception(error)

    def _work_in_turn(self) -> Any:
        """The turn ends before the result is out, so the request's prefill has every core."""
        _this_thread.task, self._started = self, time.thread_time()
        try:
            return self.work()
        finally:
            _this_thread.task = None
            self._leave_pool()

    def raise_if_cancelled(self) -> None:
        if self.result.cancelled():
            raise CancelledError
        if (spent := time.thread_time() - self._started) > (limit := limits.PREPROCESS_SECONDS):
            message = f"reading this request takes more than the limit of {limit} s of CPU time"
            raise CallError(Reason.LIMIT_EXCEEDED, message, limit=limit)
        if spent > _SLOW_SECONDS:
            if not self._slow:
                self._move_to_slow_pool()
                self._slow = SlowWork()
            self._slow.start()
            if seconds := self._slow.rest_seconds():
                time.sleep(seconds)

    def wait(self, future: Future[Any], timeout: float | None) -> None:
        started = time.monotonic()
        done = self._wait(future, self._wait_in_turn)
        self._wait_in_turn = max(self._wait_in_turn - (time.monotonic() - started), 0)
        if not done:
            assert self._pool
            with self._paused(then=self._pool):
                self._wait(future, timeout)
        self.raise_if_cancelled()

    def _move_to_slow_pool(self) -> None:
        """A large request waits there only behind a few others, since it waits in decoded form."""
        pools = self._pools
        if self._pool is pools.small or pools.slow.waiting < _LARGE_BEHIND_SLOW:
            with self._paused(then=pools.slow):
                pass

    def _leave_pool(self) -> None:
        if self._slow:
            self._slow.stop()
        if self._pool:
            self._pool.leave()
        self._pool = None

    def _wait(self, future: Future[Any], timeout: float | None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        future.add_done_callback(self._wake)
        while True:
            self._woken.clear()
            if self.result.cancelled():
                raise CancelledError
            left = None if deadline is None else deadline - time.monotonic()
            if future.done() or not self._woken.wait(left):
                return future.done()

    @contextmanager
    def _paused(self, then: _Pool) -> Iterator[None]:
        """Give up the turn, and wait for one in `then` afterwards."""
        if not self._pools.paused_threads.acquire(blocking=False):
            raise overloaded("too many requests wait for slow work", _RETRY_SECONDS)
        try:
            self._leave_pool()
            yield
            turn = then.enter(self._arrived)
            try:
                self._wait(turn, None)
            finally:
                self._pool = None if turn.cancel() else then
        finally:
            self._pools.paused_threads.release()
