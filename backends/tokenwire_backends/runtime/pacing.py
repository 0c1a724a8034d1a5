"""Pace long work that runs beside an engine which needs every core."""

import time
from functools import cache

from tokenwire_backends.loading.host import usable_threads

SLICE_SECONDS = 0.05
_REST_SECONDS = 0.025


class Pacer:
    """It has work rest after each slice, unless the server has a core to spare.

    An engine's threads spin at hundreds of barriers in each step. Once other work has pushed two
    of them onto one core, the step all but stops until that work does, whatever its priority.
    """

    def __init__(self) -> None:
        self._start_slice()

    def rest(self) -> None:
        """Call this often from the one thread that does or supervises the work."""
        elapsed = time.monotonic() - self._started
        if elapsed >= SLICE_SECONDS:
            busy_cores = (_cpu_of_other_threads() - self._cpu_at_start) / elapsed
            # The work itself has one core, and half of another is the margin.
            if busy_cores > max(_cores() - 1.5, 0.25):
                time.sleep(_REST_SECONDS)
            self._start_slice()

    def _start_slice(self) -> None:
        self._started, self._cpu_at_start = time.monotonic(), _cpu_of_other_threads()


def _cpu_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


_cores = cache(usable_threads)
