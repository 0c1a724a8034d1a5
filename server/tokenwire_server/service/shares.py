"""Weighted fair queuing: which tenant is served next, and which one a full queue turns away.

A tenant's virtual time is the tokens that it has been served, divided by its share. The tenant
with the least goes next. A new tenant starts from the server's virtual clock. A tenant saves up
little credit, and never pays for capacity that nobody else wanted.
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

    def __iter__(self) -> Iterator[Account[T]]:
        return iter(self._accounts.values())

    def __len__(self) -> int:
        return len(self._accounts)

    def backlogged(self) -> list[Account[T]]:
        return [account for account in self if account.queue]

    def join(self, tenant: Tenant) -> Account[T]:
        """Return the tenant's account, to whose queue the caller is about to add."""
        account = self._accounts.get(tenant.id)
        if not (account and account.queue):
            self._advance_clock()
        if not account:
            account = self._accounts[tenant.id] = Account(tenant, virtual_time=self._clock)
            self._total_share += tenant.share
        elif not account.queue:
            most_behind = self._clock - _MAX_CREDIT_TOKENS / tenant.share
            account.virtual_time = max(account.virtual_time, most_behind)
        self._total_share += tenant.share - account.tenant.share
        account.tenant = tenant
        return account

    def charge(self, account: Account[T], tokens: int) -> None:
        account.virtual_time += tokens / account.tenant.share
        self._clock += tokens / self._total_share

    def close_if_idle(self, account: Account[T]) -> None:
        if not (account.queue or account.running):
            del self._accounts[account.tenant.id]
            self._total_share = sum(each.tenant.share for each in self)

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

    def _advance_clock(self) -> None:
        """Catch up with the waiting tenants. If none waits, all start afresh."""
        if waiting := self.backlogged():
            self._clock = max(self._clock, min(each.virtual_time for each in waiting))
            return
        self._clock = 0
        for account in self:
            account.virtual_time = 0
