"""A semaphore and a quota that divide a resource among tenants. Threads may share both.

Each keeps state only for the tenants that have work, since there may be any number of them.
"""

import bisect
import math
import threading
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field


class Permit(Future[None]):
    """A place in a semaphore's queue. The future is done once the permit is granted."""

    def __init__(self, tenant: str, arrived: float) -> None:
        super().__init__()
        self.tenant, self.arrived = tenant, arrived


@dataclass(slots=True)
class _Demand:
    """One tenant's permits."""

    waiting: list[Permit] = field(default_factory=list)  # The oldest call comes first.
    held: set[Permit] = field(default_factory=set)
    last_released: float = -math.inf

    def rank(self) -> tuple[int, float]:
        return len(self.held), max(self.waiting[0].arrived, self.last_released)


class FairSemaphore:
    """A semaphore that serves the tenant with the fewest permits, and equals in rotation."""

    def __init__(self, permits: int) -> None:
        self._free, self._lock = permits, threading.Lock()
        self._demands: dict[str, _Demand] = {}

    @property
    def waiting(self) -> int:
        with self._lock:
            return sum(len(demand.waiting) for demand in self._demands.values())

    def request(self, tenant: str, arrived: float) -> Permit:
        """Join the queue without blocking. Every permit must be released, granted or not."""
        permit = Permit(tenant, arrived)
        with self._lock:
            demand = self._demands.setdefault(tenant, _Demand())
            bisect.insort(demand.waiting, permit, key=lambda each: each.arrived)
        self._grant()
        return permit

    def withdraw(self, permit: Permit) -> None:
        """Take a permit out of the queue. One that was already granted stays with its holder."""
        with self._lock:
            demand = self._demands.get(permit.tenant)
            if demand and permit in demand.waiting:
                demand.waiting.remove(permit)
                self._forget_if_idle(permit.tenant)

    def release(self, permit: Permit) -> None:
        """Give back a permit, or withdraw it. Doing so twice is harmless."""
        if not permit.done():
            self.withdraw(permit)
        with self._lock:
            demand = self._demands.get(permit.tenant)
            if demand and permit in demand.held:
                demand.held.remove(permit)
                demand.last_released = time.monotonic()
                self._free += 1
                self._forget_if_idle(permit.tenant)
        self._grant()

    def _forget_if_idle(self, tenant: str) -> None:
        if not (self._demands[tenant].waiting or self._demands[tenant].held):
            del self._demands[tenant]

    def _grant(self) -> None:
        """Grant at most one permit, which is all that one request or release makes possible."""
        with self._lock:
            waiting = (demand for demand in self._demands.values() if demand.waiting)
            if not (self._free and (demand := min(waiting, key=_Demand.rank, default=None))):
                return
            demand.held.add(permit := demand.waiting.pop(0))
            self._free -= 1
        permit.set_result(None)  # This runs callbacks, so it is outside the lock.


class FairQuota:
    """A bound on what cannot be taken back from a tenant, such as a thread that is blocked.

    A tenant may take more only while it holds less than is free, so a flood leaves room for the
    others. One that is alone gets `for_one`, and all together get twice that.
    """

    def __init__(self, for_one: int) -> None:
        self.capacity = self._free = 2 * for_one
        self._held, self._lock = Counter[str](), threading.Lock()

    def acquire(self, tenant: str, amount: int = 1) -> bool:
        with self._lock:
            if self._held[tenant] >= self._free:
                return False
            self._held[tenant] += amount
            self._free -= amount
            return True

    def release(self, tenant: str, amount: int = 1) -> None:
        with self._lock:
            self._held[tenant] -= amount
            self._free += amount
            if not self._held[tenant]:
                del self._held[tenant]
