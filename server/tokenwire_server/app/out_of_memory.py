"""Say in one line that the server ran out of memory as it started."""

import re
import resource
from collections.abc import Callable
from typing import TYPE_CHECKING

from tokenwire_backends import LoadError
from tokenwire_backends.errors import causes, first_line, is_failed_allocation
from tokenwire_server.core.errors import StartupError

if TYPE_CHECKING:
    from asyncio import Task

_HINT = "give it more memory, or serve a smaller or a quantized model"
# Python and the loader of libraries say only this when no addresses are left.
_NO_ADDRESSES = re.compile("failed to map segment|can't start new thread|without (setting an )?exc")
_MIN_FREE_BYTES = 64 * 2**20
# Loading takes memory no faster than this, so a check is needed only when it could have run out.
_MAX_BYTES_PER_SECOND = 8 * 2**30


def as_out_of_memory(error: BaseException) -> StartupError | None:
    """Return the error to show if the host's memory ran out, whatever a library made of that."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    is_limited = limit != resource.RLIM_INFINITY
    for cause in reversed(causes(error)):
        if is_failed_allocation(cause) or (is_limited and _NO_ADDRESSES.search(str(cause))):
            # An engine's own hint is right for a GPU, whose libraries alone use these words.
            if isinstance(error, LoadError | StartupError) and "out of memory" in str(cause):
                return None
            what = first_line(cause).partition("; ")[0]
            hint = f"raise `ulimit -v` above {limit >> 10}" if is_limited else _HINT
            return StartupError(f"the server is out of memory ({what}); {hint}")
    return None


async def fail_before_the_kernel_kills(running: "Task[int]", is_ready: Callable[[], bool]) -> None:
    """Raise if memory is about to run out in loading. At a cgroup's limit, no allocation fails."""
    import asyncio  # `tokenwire --help` loads this file, and needs none of these.

    import psutil

    from tokenwire_backends.loading import host

    while not (running.done() or is_ready()):
        if (free := host.free_memory()) + psutil.swap_memory().free < _MIN_FREE_BYTES:
            used = psutil.Process().memory_info().rss
            raise MemoryError(f"loading has taken {used >> 20} MiB, and {free >> 20} MiB is left")
        await asyncio.wait([running], timeout=max(free, _MIN_FREE_BYTES) / _MAX_BYTES_PER_SECOND)
