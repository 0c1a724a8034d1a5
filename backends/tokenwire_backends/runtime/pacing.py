"""Pace long work that runs beside an engine which needs every core."""

import time
from functools import cache

from tokenwire_backends.loading.host import usable_threads

# All paced work rests in the same part of each period, so that the engine then has every core.
_PERIOD_SECONDS, _REST_SECONDS = 0.08, 0.05
_MEASURED_SECONDS = 0.01


class Pacer:
    """It tells slow work when to rest, which is never while the server has a core to spare.

    An engine's threads spin at hundreds of barriers in each step. Once other work has pushed two
    of them onto one core, the step all but stops until that work does, whatever its priority.
    """

    def __init__(self) -> None:
        self._measured_at, self._cpu_seconds = time.monotonic(), _cpu_of_other_threads()
        self._cores_are_short = False

    def rest_seconds(self) -> float:
        """Call this often, from the one thread that does or supervises the work."""
        now = time.monotonic()
        if (rest := -now % _PERIOD_SECONDS) > _REST_SECONDS:
            return 0
        if (elapsed := now - self._measured_at) > _MEASURED_SECONDS:
            before, self._cpu_seconds = self._cpu_seconds, _cpu_of_other_threads()
            busy_cores = (self._cpu_seconds - before) / elapsed
            # The work itself has one core, and half of another is the margin.
            self._cores_are_short = busy_cores > max(_cores() - 1.5, 0.25)
            self._measured_at = now
        return rest if self._cores_are_short else 0


def _cpu_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


_cores = cache(usable_threads)
