"""The threads on which the operator's hooks run.

A hook may block, and Python cannot stop it. Its thread counts against its tenant until it returns,
even if its request has ended.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TypeVar

from tokenwire_server.core import limits
from tokenwire_server.core.errors import overloaded
from tokenwire_server.core.fair_share import FairQuota
from tokenwire_server.core.workers import RETRY_SECONDS, wait_for
from tokenwire_server.telemetry.logs import log_failure

T = TypeVar("T")

MAX_INPUT_THREADS, MAX_SPARE_LOOPS = 128, 64
_BLOCKED_SECONDS = 0.05  # A call that takes this long counts as blocking.
_SPARE_SECONDS = 10  # The spare loops take all calls for this long after one was held up.


class HookThreads:
    """The hooks of new requests have other threads than `on_output`, so they stall no stream."""

    def __init__(self) -> None:
        self._input_quota, self._spare_quota = map(FairQuota, (MAX_INPUT_THREADS, MAX_SPARE_LOOPS))
        self._input_threads = ThreadPoolExecutor(self._input_quota.capacity, "input-hook")
        self._spare_loops: list[_LoopExecutor] = []  # These are idle.
        self._use_spares_until = -math.inf

    def run_input(self, function: Callable[[], T], tenant: str) -> T:
        """Call a new request's hook from its worker thread, or raise `TimeoutError`."""
        if not self._input_quota.acquire(tenant):
            raise overloaded("too many requests wait for an extension", RETRY_SECONDS)
        call = self._input_threads.submit(function)
        call.add_done_callback(lambda _: self._input_quota.release(tenant))
        return wait_for(call, limits.HOOK_SECONDS)

    async def run_output(self, function: Callable[[], T], tenant: str) -> T:
        """Hooks that never block share one event loop, so they may start tasks and need no lock."""
        if time.monotonic() > self._use_spares_until:
            result = asyncio.wrap_future(call := self._shared_loop.submit(function))
            try:
                # Only a call that has not started can be cancelled.
                while not (self._shared_loop.is_blocked and call.cancel()):
                    await asyncio.wait([result], timeout=_BLOCKED_SECONDS)
                    if result.done():
                        return result.result()
            finally:
                result.cancel()
            self._use_spares_until = time.monotonic() + _SPARE_SECONDS
        return await self._run_on_spare_loop(function, tenant)

    @cached_property
    def _shared_loop(self) -> "_LoopExecutor":
        return _LoopExecutor()

    async def _run_on_spare_loop(self, function: Callable[[], T], tenant: str) -> T:
        while not self._spare_quota.acquire(tenant):
            await asyncio.sleep(_BLOCKED_SECONDS)
        try:
            loop = self._spare_loops.pop() if self._spare_loops else _LoopExecutor()
        except Exception:
            self._spare_quota.release(tenant)
            raise
        call = loop.submit(function)
        call.add_done_callback(lambda _: self._spare_loops.append(loop))
        call.add_done_callback(lambda _: self._spare_quota.release(tenant))
        return await asyncio.wrap_future(call)


class _LoopExecutor:
    """An executor with one thread, whose calls run inside an event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._call_started = math.inf  # This is finite only while a call runs.
        threading.Thread(target=self._serve, name="output-hook", daemon=True).start()

    @property
    def is_blocked(self) -> bool:
        return time.monotonic() > self._call_started + _BLOCKED_SECONDS

    def submit(self, function: Callable[[], T]) -> Future[T]:
        call = Future[T]()
        self._loop.call_soon_threadsafe(self._call, function, call)
        return call

    def _serve(self) -> None:
        while True:  # A task that a hook has started may stop the loop.
            try:
                self._loop.run_forever()
            except BaseException as error:
                log_failure("an extension's task", error)

    def _call(self, function: Callable[[], T], call: Future[T]) -> None:
        if not call.set_running_or_notify_cancel():
            return
        self._call_started = time.monotonic()
        try:
            call.set_result(function())
        except Exception as error:
            call.set_exception(error)
        self._call_started = math.inf
