"""Bounds on what callers hold while the server waits for them. All belong to the event loop."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class Holdings(Generic[T]):
    """The items that each owner holds, and their sizes."""

    def __init__(self) -> None:
        self.total = 0
        self._owners: dict[T, Hashable] = {}
        self._items: dict[Hashable, Counter[T]] = {}  # An owner's oldest item comes first.
        self._totals = Counter[Hashable]()

    def add(self, item: T, owner: Hashable, size: int = 1) -> None:
        """Add an item, or add to its size."""
        self._owners[item] = owner
        self._items.setdefault(owner, Counter())[item] += size
        self._totals[owner] += size
        self.total += size

    def discard(self, item: T) -> None:
        if item in self._owners:
            owner = self._owners.pop(item)
            size = self._items[owner].pop(item)
            self._totals[owner] -= size
            self.total -= size
            if not self._items[owner]:
                del self._items[owner], self._totals[owner]

    def next_to_evict(self) -> T:
        """Return the oldest item of the owner that holds the most."""
        [(owner, _)] = self._totals.most_common(1)
        return next(iter(self._items[owner]))


class EvictingLimiter:
    """A limit that makes room by eviction, so that callers who stall keep nobody else out."""

    def __init__(self, capacity: int, *, timeout: float | None = None, grace: float = 0) -> None:
        """A slot may be held for `timeout` seconds, and is safe from eviction for `grace`."""
        self._capacity, self._timeout, self._grace = capacity, timeout, grace
        self._held = Holdings[tuple[asyncio.Timeout, float]]()

    @asynccontextmanager
    async def slot(self, owner: str = "") -> AsyncIterator[Callable[[int], None]]:
        """Give a function that adds to the slot's size, which starts at 1.

        Raise `TimeoutError` if the block gets no slot, is evicted, or runs out of time.
        """
        async with asyncio.timeout(self._timeout) as timeout:
            holder = (timeout, time.monotonic())

            def grow(more: int) -> None:
                self._held.add(holder, owner, more)
                while self._held.total > self._capacity:
                    self._evict()

            try:
                grow(1)
                yield grow
            finally:
                self._held.discard(holder)

    def _evict(self) -> None:
        timeout, arrival = holder = self._held.next_to_evict()
        if time.monotonic() - arrival < self._grace:
            raise TimeoutError
        self._held.discard(holder)
        if not timeout.expired():
            timeout.reschedule(0)
