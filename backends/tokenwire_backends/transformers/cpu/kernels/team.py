"""Share the tasks of each stage among threads. The caller leads, and workers help if they can.

Threads claim tasks instead of owning a share, and nobody waits for a worker that holds none. A
worker offers its core to other processes while it holds none, so it is seldom stopped with one.
"""

import time
from typing import Any, NamedTuple

from llvmlite import ir

from tokenwire_backends.transformers.cpu.compiler import tiles as tl
from tokenwire_backends.transformers.cpu.compiler.isa import pause
from tokenwire_backends.transformers.cpu.compiler.tiles import ADDRESS, INT64, Pointer, builder
from tokenwire_backends.transformers.cpu.kernels.launch import Batch, jit, kernel

# A stage's entry does the tasks from `first` to `stop`, and returns how many the stage has.
ENTRY_TYPE = ir.FunctionType(INT64, [ADDRESS, ADDRESS, INT64, INT64, ADDRESS])
# These index the words that a team shares. Each counter has a cache line of its own. From `ASLEEP`
# on, each worker has 0 while it is awake, and otherwise the descriptor that wakes it.
_UNCLAIMED, _DONE, _ENTRY, _ARGUMENTS, _TASKS, BATCH, THREADS, ASLEEP = 0, 16, *range(32, 37), 48
_SPIN_NANOSECONDS = 100_000  # A thread that has waited this long offers its core to others.
_IDLE_NANOSECONDS = 3_000_000  # A worker that has waited this long sleeps.
_BUSY_NANOSECONDS = 500_000  # A worker offers its core this often, before the system takes it.
_CLOCK = time.CLOCK_MONOTONIC


def _run_tasks(entry: int, words: int, team: Pointer, first: int, stop: int, own: Pointer) -> Any:
    emit = builder.get()
    addresses = [emit.inttoptr(tl.scalar(each), ADDRESS) for each in (words, team[BATCH])]
    function = emit.inttoptr(tl.scalar(entry), ENTRY_TYPE.as_pointer())
    return tl.number(emit.call(function, [*addresses, *map(tl.scalar, (first, stop)), *own.parts]))


def _atomic(operation: str, word: Pointer, value: int) -> Any:
    address = tl.typed(word, INT64)
    return tl.number(builder.get().atomic_rmw(operation, address, tl.scalar(value), "acq_rel"))


def _acquire(word: Pointer) -> Any:
    return tl.number(builder.get().load_atomic(tl.typed(word, INT64), "acquire", 8))


def _libc(name: str, *arguments: Any) -> Any:
    values = (each.parts[0] if isinstance(each, Pointer) else tl.scalar(each) for each in arguments)
    return tl.number(tl.call(name, INT64, *values))


@jit
def _now() -> int:
    clock = tl.local("int64", 2)
    _libc("clock_gettime", _CLOCK, clock)
    return int(clock[0] * 1_000_000_000 + clock[1])


@jit
def _claim_and_run(team: Pointer, scratch: Pointer) -> bool:
    """Do some tasks of the current stage, and tell whether there were any."""
    seen = _acquire(team + _UNCLAIMED)
    if seen <= 0:
        pause()
        return False
    # Long runs first keep a thread's reads sequential, and short ones last even out the end.
    length = max(seen // (2 * team[THREADS]), 1)
    unclaimed = _atomic("sub", team + _UNCLAIMED, length)
    if unclaimed <= 0:
        return False
    # The stage may be a later one by now. It cannot change again until these tasks are done.
    first, length = team[_TASKS] - unclaimed, min(length, unclaimed)
    _run_tasks(team[_ENTRY], team[_ARGUMENTS], team, first, first + length, scratch)
    _atomic("add", team + _DONE, length)
    return True


class Leader(NamedTuple):
    team: Pointer
    size: int
    stages: Pointer  # A stage is the addresses of its entry and of its arguments.


@kernel(lambda _, __: (1, 1))
def lead(leader: Leader, _: Batch, __: int, ___: int, scratch: Pointer) -> None:
    team = leader.team
    for stage in range(leader.size):
        entry, arguments = leader.stages[2 * stage], leader.stages[2 * stage + 1]
        tasks = _run_tasks(entry, arguments, team, 0, 0, scratch)
        if min(tasks, team[THREADS]) <= 1:
            _run_tasks(entry, arguments, team, 0, tasks, scratch)
            continue
        team[_ENTRY], team[_ARGUMENTS], team[_TASKS], team[_DONE] = entry, arguments, tasks, 0
        _atomic("xchg", team + _UNCLAIMED, tasks)
        for worker in range(ASLEEP + 1, ASLEEP + min(tasks, team[THREADS])):
            if _acquire(team + worker):
                _libc("write", _atomic("xchg", team + worker, 0), scratch, 1)
        while _claim_and_run(team, scratch):
            pass
        finished = _now()
        while _acquire(team + _DONE) < tasks:
            pause()
            if _now() - finished > _SPIN_NANOSECONDS:
                _libc("sched_yield")


class Worker(NamedTuple):
    team: Pointer
    number: int
    read_fd: int  # These are the two ends of the pipe on which it sleeps.
    wake_fd: int


@kernel(lambda _, __: (1, 1))
def work(worker: Worker, _: Batch, __: int, ___: int, scratch: Pointer) -> None:
    team = worker.team
    while True:
        now = worked = yielded = _now()
        while now - worked < _IDLE_NANOSECONDS and worker.number < _acquire(team + THREADS):
            if now - worked > _SPIN_NANOSECONDS or now - yielded > _BUSY_NANOSECONDS:
                _libc("sched_yield")
                yielded = _now()
            if _claim_and_run(team, scratch):
                worked = _now()
            now = _now()
        _atomic("xchg", team + (ASLEEP + worker.number), worker.wake_fd)
        _libc("read", worker.read_fd, scratch, 1)
