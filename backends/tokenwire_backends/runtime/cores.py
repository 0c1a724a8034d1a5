"""Share the cores between an engine that would use them all and the slow work beside it.

An engine's threads spin at hundreds of barriers in each step. Once other work has pushed two of
them onto one core, the step all but stops until that work does. So an engine gives up a thread
for each piece of slow work. A loop or a plug-in cannot do that, and no engine can in the middle of
a step, so beside those the slow work sleeps for most of each period.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from tokenwire_backends.loading.host import usable_threads

# All slow work rests in the same part of each period, so that the engine then has every core.
_PERIOD_SECONDS, _REST_SECONDS = 0.08, 0.05
_MEASURED_SECONDS = 0.01
# A step takes the GIL back hundreds of times, and beside busy Python code each waits this long.
_USUAL_SWITCH_SECONDS, _QUICK_SWITCH_SECONDS = sys.getswitchinterval(), 0.0003

# The cores belong to the process, and so does this state.
_cores = cache(usable_threads)
_running: set["SlowWork"] = set()
_engine_has_made_room = threading.Event()


class SlowWork:
    """Work that may keep a core busy for long. One thread does it or supervises it."""

    def __init__(self) -> None:
        self._measured_at, self._cpu_seconds = time.monotonic(), _cpu_of_other_threads()
        self._cores_are_short = False

    def start(self) -> None:
        """Claim a core from the engine's next step on, until `stop`."""
        _running.add(self)
        sys.setswitchinterval(_QUICK_SWITCH_SECONDS)

    def stop(self) -> None:
        _running.discard(self)
        if not _running:
            sys.setswitchinterval(_USUAL_SWITCH_SECONDS)

    def rest_seconds(self) -> float:
        """Return how long to rest now, which is 0 while there is a core to spare. Ask often."""
        now = time.monotonic()
        if _engine_has_made_room.is_set() or (rest := -now % _PERIOD_SECONDS) > _REST_SECONDS:
            return 0
        if (elapsed := now - self._measured_at) > _MEASURED_SECONDS:
            before, self._cpu_seconds = self._cpu_seconds, _cpu_of_other_threads()
            busy_cores = (self._cpu_seconds - before) / elapsed
            # The work itself has one core, and half of another is the margin.
            self._cores_are_short = busy_cores > max(_cores() - 1.5, 0.25)
            self._measured_at = now
        return rest if self._cores_are_short else 0


@contextmanager
def slow_work() -> Iterator[None]:
    """Claim a core for a library's call, which cannot be made to rest."""
    (work := SlowWork()).start()
    try:
        yield
    finally:
        work.stop()


class EngineThreads:
    """The compute threads of an engine on a CPU, which always keeps at least half of them."""

    def __init__(self, count: int, resize: Callable[[int], None]) -> None:
        self._most = self._count = count
        self._resizers, self._spare_cores = [resize], max(_cores() - count, 0)

    def include(self, other: "EngineThreads") -> None:
        """Resize a second model's threads with these, since it runs within the same steps."""
        self._resizers += other._resizers

    def make_room(self) -> float:
        """Resize the engine between steps, and return the share of its threads that it keeps."""
        given_up = min(max(len(_running) - self._spare_cores, 0), self._most // 2)
        if self._count != self._most - given_up:
            self._count = self._most - given_up
            for resize in self._resizers:
                resize(self._count)
            (_engine_has_made_room.set if given_up else _engine_has_made_room.clear)()
        return self._count / self._most


def _cpu_of_other_threads() -> float:
    return time.process_time() - time.thread_time()
