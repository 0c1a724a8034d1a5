"""Weighted fair queuing: which tenant is served next, and which one a full queue turns away.

A tenant's virtual time is the tokens that it has been served, divided by its share. The tenant
with the least goes next. A new tenant starts from the server's virtual clock. A tenant saves up
little credit, keeps its debt between two calls, and never pays for what nobody else wanted.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tokenwire_server.core.tenants import Tenant

T = TypeVar("T")

# A busy tenant's queue is often empty for a moment, which must not cancel what it is owed.
_MAX_CREDIT_TOKENS = 512


@dataclass(eq=False, slots=True)
class Account(Generic[T]):
    """A tenant that has work on the server."""

    tenant: Tenant
    queue: deque[T] = field(default_factory=deque)
    running: list[T] = field(default_factory=list)  # The first to have started comes first.
    held: int = 0  # This is its part of the capacity that the queue's bound counts.
    virtual_time: float = 0


class Shares(Generic[T]):
    """The accounts of all tenants that have work. Only the event loop may use them."""

    def __init__(self) -> None:
        self._accounts: dict[str, Account[T]] = {}
        self._clock = self._total_share = 0.0
        self._debtors: dict[str, float] = {}  # These left with a virtual time ahead of the clock.

    def __iter__(self) -> Iterator[Account[T]]:
        return iter(self._accounts.values())

    def __len__(self) -> int:
        return len(self._accounts)

    @property
    def is_contended(self) -> bool:
        return len(self._accounts) + len(self._debtors) > 1

    def backlogged(self) -> list[Account[T]]:
        return [account for account in self if account.queue]

    def join(self, tenant: Tenant, *, is_new_call: bool = True) -> Account[T]:
        """Return the tenant's account, to whose queue the caller is about to add.

        A new call brings the tenant's present settings, and an older one may have outlived its own.
        """
        account = self._accounts.get(tenant.id)
        if not (account and account.queue):
            self._set_clock()
        if not account:
            start = self._debtors.pop(tenant.id, self._clock)
            account = self._accounts[tenant.id] = Account(tenant, virtual_time=start)
            self._total_share += tenant.share
        elif not account.queue:
            most_behind = self._clock - _MAX_CREDIT_TOKENS / tenant.share
            account.virtual_time = max(account.virtual_time, most_behind)
        if is_new_call:
            self._total_share += tenant.share - account.tenant.share
            account.tenant = tenant
        return account

    def charge(self, account: Account[T], tokens: int) -> None:
        account.virtual_time += tokens / account.tenant.share
        self._clock += tokens / self._total_share

    def debt(self, account: Account[T]) -> float:
        """Return how many tokens the tenant has had beyond its share."""
        return (account.virtual_time - self._clock) * account.tenant.share

    def close_if_idle(self, account: Account[T]) -> None:
        if not (account.queue or account.running):
            del self._accounts[account.tenant.id]
            self._total_share = sum(each.tenant.share for each in self)
            if account.virtual_time > self._clock:
                self._debtors[account.tenant.id] = account.virtual_time

    def holding_more(self, tenant: Tenant, wanted: int, missing: int) -> Account[T] | None:
        """Return the account that should give up `missing`, so that `tenant` can get `wanted`.

        There is none if `tenant` would then hold the most for its share.
        """
        own = self._accounts.get(tenant.id)
        # A tenant's first call is let in whatever its share, as long as it is small.
        own_part = ((own.held if own else 0) + wanted - 1) / tenant.share

        def part_after(account: Account[T]) -> float:
            return (account.held - missing) / account.tenant.share

        largest = max(self, key=part_after, default=None)
        return largest if largest and part_after(largest) > own_part else None

    def _set_clock(self) -> None:
        """Keep the clock among the waiting tenants' times. If none waits, all start afresh."""
        if times := [account.virtual_time for account in self.backlogged()]:
            self._clock = min(max(self._clock, min(times)), max(times))
            self._debtors = {key: time for key, time in self._debtors.items() if time > self._clock}
            return
        self._clock, self._debtors = 0, {}
        for account in self:
            account.virtual_time = 0
