"""Run stages on this process's team of threads, in native code and without the GIL."""

import ctypes
import os
import threading
from array import array
from collections.abc import Sequence

from tokenwire_backends.loading.host import usable_threads
from tokenwire_backends.transformers.cpu.compiler.arguments import Arguments, Array
from tokenwire_backends.transformers.cpu.compiler.isa import check_cpu
from tokenwire_backends.transformers.cpu.compiler.jit import Stage, stage
from tokenwire_backends.transformers.cpu.kernels import team
from tokenwire_backends.transformers.cpu.kernels.launch import SCRATCH_FLOATS
from tokenwire_backends.transformers.cpu.memory import aligned

ENTRY = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)
_MAX_THREADS = 1024

check_cpu()
_words = aligned(team.ASLEEP + _MAX_THREADS, dtype="int64")
_words[:] = 0
_count = usable_threads()
_scratch: list[Array] = []  # Each thread has one, and the first is the leader's.
_leading = threading.Lock()


def set_threads(count: int) -> None:
    global _count
    _count = min(count, _MAX_THREADS)


def thread_count() -> int:
    return _count


class Pipeline:
    """Stages that run one after another in a single call.

    A stage with offloaded weights starts a new call, once they have been read.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages  # The calls hold only the addresses of their arguments.
        calls: list[tuple[Stage, array[int]]] = []
        for each in stages:
            if each.fetch or not calls:
                calls.append((each, array("q")))
            calls[-1][1].extend((each.entry, each.arguments.address))
        self._calls = [
            (first, stage(team.lead, team=_words, size=len(words) // 2, stages=words))
            for first, words in calls
        ]

    def run(self, batch: Arguments) -> None:
        with _leading:
            threads = thread_count()
            _words[team.BATCH], _words[team.THREADS] = batch.address, threads
            while len(_scratch) < threads:
                _add_thread()
            for first, leader in self._calls:
                if first.fetch:
                    first.arguments.held["projections"].words[0] = first.fetch()
                _call(leader, _scratch[0])


def _add_thread() -> None:
    scratch = aligned(SCRATCH_FLOATS)
    if _scratch:
        pipe = dict(zip(("read_fd", "wake_fd"), os.pipe(), strict=True))
        worker = stage(team.work, team=_words, number=len(_scratch), **pipe)
        threading.Thread(target=_call, args=(worker, scratch), name="kernels", daemon=True).start()
    _scratch.append(scratch)


def _call(role: Stage, scratch: Array) -> None:
    """Run one of the team's own kernels. They read no batch, so any address stands for it."""
    address = role.arguments.address
    ENTRY(role.entry)(address, address, 0, 1, scratch.ctypes.data)
