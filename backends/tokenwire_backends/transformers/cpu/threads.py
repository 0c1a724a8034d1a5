"""Run stages on this process's team of threads, in native code and without the GIL."""

import ctypes
import os
import threading
from array import array
from collections.abc import Sequence

import torch

from tokenwire_backends.transformers.cpu.compiler.arguments import Arguments
from tokenwire_backends.transformers.cpu.compiler.isa import check_cpu
from tokenwire_backends.transformers.cpu.compiler.jit import Stage, stage
from tokenwire_backends.transformers.cpu.kernels import team
from tokenwire_backends.transformers.cpu.kernels.launch import SCRATCH_FLOATS

ENTRY = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)
_MAX_THREADS = 1024

check_cpu()
_shared = torch.zeros(team.ASLEEP + _MAX_THREADS, dtype=torch.int64)
_words = _shared.numpy()
_scratch: list[torch.Tensor] = []  # Each thread has one, and the first is the leader's.
_leading = threading.Lock()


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
            (first, stage(team.lead, team=_shared, size=len(words) // 2, stages=words))
            for first, words in calls
        ]

    def run(self, batch: Arguments) -> None:
        """Run on as many threads as torch is set to."""
        with _leading:
            threads = min(torch.get_num_threads(), _MAX_THREADS)
            _words[team.BATCH], _words[team.THREADS] = batch.address, threads
            while len(_scratch) < threads:
                _add_thread()
            for first, leader in self._calls:
                if first.fetch:
                    first.arguments.held["projections"].words[0] = first.fetch()
                _call(leader, _scratch[0])


def _add_thread() -> None:
    scratch = torch.empty(SCRATCH_FLOATS, dtype=torch.float32)
    if _scratch:
        pipe = dict(zip(("read_fd", "wake_fd"), os.pipe(), strict=True))
        worker = stage(team.work, team=_shared, number=len(_scratch), **pipe)
        threading.Thread(target=_call, args=(worker, scratch), name="kernels", daemon=True).start()
    _scratch.append(scratch)


def _call(role: Stage, scratch: torch.Tensor) -> None:
    """Run one of the team's own kernels. They read no batch, so any address stands for it."""
    address = _shared.data_ptr()
    ENTRY(role.entry)(role.arguments.address, address, 0, 1, scratch.data_ptr())
