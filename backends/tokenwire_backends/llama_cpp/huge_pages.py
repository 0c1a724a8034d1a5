"""Put the weights on transparent huge pages.

A decoding step on a CPU reads every weight once, and on 4 KiB pages spends several percent of its
time on address translation. llama.cpp does not say where it allocates, so its buffers are found as
the large anonymous mappings that appear while it loads.
"""

import ctypes
import mmap
from pathlib import Path

_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_LARGE_BYTES = 16 * 2**20


def available() -> bool:
    return _SETTING.exists() and "[never]" not in _SETTING.read_text()


class HugePages:
    """Create this before a load, and call `advise` once buffers are allocated but not filled."""

    def __init__(self) -> None:
        self._known = _large_anonymous_mappings()
        self._advised = False

    def advise(self) -> None:
        if self._advised:
            return
        self._advised = True
        for start, size in _large_anonymous_mappings() - self._known:
            # If the kernel refuses this advice, the pages just stay small.
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE
            )


def _large_anonymous_mappings() -> set[tuple[int, int]]:
    found = set()
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        addresses, permissions, _, _, _, *name = line.split()
        start, end = (int(address, 16) for address in addresses.split("-"))
        if not name and permissions == "rw-p" and end - start >= _LARGE_BYTES:
            found.add((start, end - start))
    return found
