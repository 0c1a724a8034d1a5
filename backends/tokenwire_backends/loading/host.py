"""How much of this machine the process may use. In a container, that is less than it can see."""

import ctypes
import logging
import os
import resource
import stat
from collections.abc import Iterator
from pathlib import Path

import psutil

log = logging.getLogger(__name__)

_ROOT = Path("/")
_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# A cgroup's plain usage would also count the page cache, which the kernel gives back on demand.
_HELD_IN_V1, _HELD_IN_V2 = ("total_rss", "total_shmem"), ("anon", "shmem")


def usable_threads(root: Path = _ROOT) -> int:
    """Return the number of compute threads that fits the affinity mask and the CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        cpus = os.sched_getaffinity(0)
        logical, physical = len(cpus), len({_core_of(cpu, root) for cpu in cpus})
    else:
        logical = os.cpu_count() or 1
        physical = psutil.cpu_count(logical=False) or logical
    # Two threads on one core share its vector units, so they help only on a small machine.
    threads = max(physical, min(logical, 4))
    # A quota is rounded down, since all threads wait at the next barrier for a throttled one.
    return max(1, min([threads, *map(int, _cpu_quotas(root))]))


def free_memory(root: Path = _ROOT) -> int:
    """Return how many bytes can still be allocated within the machine and every limit."""
    free = [psutil.virtual_memory().available]
    for group in _cgroups("memory", root):
        if limits := [int(text) for name in _LIMITS if (text := _read(group / name)).isdigit()]:
            stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            kinds = _HELD_IN_V2 if "anon" in stats else _HELD_IN_V1
            free.append(min(limits) - sum(int(stats.get(kind, 0)) for kind in kinds))
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free.append(addresses - psutil.Process().memory_info().vms)
    return max(0, min(free))


def mapped_file_bytes() -> int:
    """Return how much of this process's resident memory is files, on a system that tells."""
    return int(getattr(psutil.Process().memory_info(), "shared", 0))


def return_freed_memory() -> None:
    """Return freed memory to the operating system.

    glibc would keep what loading has freed, such as weights that were replaced or offloaded.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _core_of(cpu: int, root: Path) -> str:
    siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    return _read(siblings) or str(cpu)


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups("cpu", root):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            yield int(quota) / int(period)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """Yield this process's cgroup folder (v1 or v2) and its parents, whose limits all apply."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def compile_cache(chosen: str | None) -> Path:
    """Return the folder for compiled code, which need not exist yet."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(chosen or f"{home}/tokenwire/compiled")).absolute()


def private_folder(cache: Path) -> Path | None:
    """Return this user's folder within a cache, or `None` with a warning if it cannot be had.

    What it holds is run as code, so nobody else may be able to write there.
    """
    folder = cache / f"user-{os.geteuid()}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not is_private(folder.lstat()):
            raise PermissionError(f"others can write to {folder}; delete it")
    except OSError as error:
        log.warning("each start compiles anew, since the compile cache cannot be used: %s", error)
        return None
    return folder


def is_private(status: os.stat_result) -> bool:
    """Tell whether only this user can change a file or a folder."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
