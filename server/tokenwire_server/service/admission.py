"""Admission control decides who runs, who waits, who is preempted and who is refused."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from tokenwire_server.core.errors import CallError, Reason, overloaded
from tokenwire_server.core.tenants import Tenant
from tokenwire_server.service.shares import Account, Shares

_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.05, 2.0
# Each slot counts as this many tokens that its tenant is about to get. Slots therefore change
# hands only after about this many steps.
QUANTUM_TOKENS = 32
# A tenant's only call starts at once, unless the tenant is this far beyond its share.
_MAX_DEBT_TOKENS = 1024
_SMOOTHING = 0.1


@dataclass(eq=False, slots=True)
class Call:
    """What the tickets of one call share. Once it has begun, it is never refused."""

    tenant: Tenant
    priority: int = 0
    deadline: float = math.inf  # This is on the monotonic clock.
    unpaid_tokens: int = 0  # Its input counts against the tenant's rate limit as it begins.
    begun: bool = False


@dataclass(eq=False, slots=True)
class Ticket:
    """A place in the queue, and then a slot. Whoever gets one must give it to `leave`."""

    call: Call
    account: "_Account"
    granted: asyncio.Future[None] = field(default_factory=asyncio.Future)
    overtaken: int = 0
    started: float | None = None  # This is set while it has a slot.
    # A holder that can be preempted sets this. Once it is called, it must `requeue` or `leave`.
    preempt: Callable[[], None] | None = None
    tokens: int = 0  # It has generated this many since it got its slot.
    time_slice: int = QUANTUM_TOKENS  # Generating this many makes up for the cost of its start.
    stalled_since: float = math.inf  # It has since lost each slot before it had generated anything.


_Account: TypeAlias = Account[Ticket]


class Admission:
    """The slots and the queue of a generating engine. Only the event loop may use them.

    Nothing here awaits, so a count is never out of date.
    """

    def __init__(self, slots: int, max_queue: int) -> None:
        self.slots, self._max_queue = slots, max_queue
        self.running = self.waiting = 0  # Nothing waits unless every slot is taken.
        self._shares = Shares[Ticket]()
        self._newcomers: dict[Ticket, None] = {}  # Each waits, and its tenant had nothing else.
        self._handover: tuple[Ticket, Ticket] | None = None  # The first makes way for the second.
        self._balancing = False
        self._seconds_in_slot = 0.0  # This is a moving average.

    @property
    def free_places(self) -> int:
        return self.slots + self._max_queue - self.running - self.waiting

    def check_room(self, tenant: Tenant, count: int = 1) -> _Account | None:
        """Raise unless `count` tickets fit. Return the account that would have to make room."""
        if (missing := count - self.free_places) <= 0:
            return None
        if account := self._shares.holding_more(tenant, count, missing):
            return account
        raise self._full()

    def make_room(self, tenant: Tenant, count: int) -> None:
        """Refuse the last calls of the tenant that holds the most, or raise if that is this one.

        A call that has begun is kept, so the queue may then be over its length for a while.
        """
        account = self.check_room(tenant, count)
        for ticket in list(reversed(account.queue)) if account else ():
            if self.free_places >= count:
                break
            self._refuse(ticket.call, ticket.account, self._full())

    def enter(self, call: Call) -> Ticket:
        """Join the queue, whether it has room or not."""
        account = self._shares.join(call.tenant, is_new_call=not call.begun)
        ticket, place = Ticket(call, account), len(account.queue)
        if not (account.held or call.begun):
            self._newcomers[ticket] = None
        # Nobody is overtaken more often than the queue is long, so nobody starves.
        while place and (ahead := account.queue[place - 1]).call.priority < call.priority:
            if ahead.overtaken >= self._max_queue:
                break
            ahead.overtaken += 1
            place -= 1
        self._enqueue(ticket, place)
        self._fill_slots()
        return ticket

    def requeue(self, ticket: Ticket) -> None:
        """Give up the slot of a preempted ticket, which goes before its tenant's equals."""
        queue, priority = self._shares.join(ticket.account.tenant).queue, ticket.call.priority
        behind = (place for place, each in enumerate(queue) if each.call.priority <= priority)
        stalled_since = min(ticket.stalled_since, time.monotonic())
        ticket.stalled_since = math.inf if ticket.tokens else stalled_since
        ticket.granted, ticket.tokens, ticket.preempt = asyncio.Future(), 0, None
        self._enqueue(ticket, next(behind, len(queue)))
        self._release(ticket)

    def leave(self, ticket: Ticket) -> None:
        if ticket.started is not None:
            self._release(ticket)
        elif ticket in ticket.account.queue:
            self._drop(ticket)

    def charge(self, ticket: Ticket, tokens: int) -> None:
        """Count tokens that were computed for a ticket."""
        if self._shares.is_contended:
            self._shares.charge(ticket.account, tokens)
            self._balance_soon()

    def position(self, ticket: Ticket) -> int:
        """Return the place among its tenant's, from 1, or 0 for a ticket that is not waiting."""
        queue = ticket.account.queue
        return queue.index(ticket) + 1 if ticket in queue else 0

    def refuse_waiting(self, reason: Reason, message: str) -> None:
        for account in self._shares.backlogged():
            for call in dict.fromkeys(ticket.call for ticket in account.queue):
                self._refuse(call, account, CallError(reason, message))

    def _full(self) -> CallError:
        message = f"{self.running} requests run and {self.waiting} wait"
        return queue_full(message, self._seconds_in_slot / self.slots)

    def _refuse(self, call: Call, account: _Account, error: CallError) -> None:
        for ticket in [each for each in account.queue if each.call is call and not call.begun]:
            self._drop(ticket)
            if not ticket.granted.done():
                ticket.granted.set_exception(error)
                ticket.granted.exception()  # Otherwise asyncio logs an error that nobody awaits.

    def _enqueue(self, ticket: Ticket, place: int) -> None:
        ticket.account.queue.insert(place, ticket)
        ticket.account.held += 1
        self.waiting += 1

    def _dequeue(self, ticket: Ticket) -> None:
        ticket.account.queue.remove(ticket)
        self._newcomers.pop(ticket, None)
        self.waiting -= 1

    def _drop(self, ticket: Ticket) -> None:
        self._dequeue(ticket)
        ticket.account.held -= 1
        self._shares.close_if_idle(ticket.account)

    def _grant(self, ticket: Ticket) -> None:
        # The service cancels a call at its deadline, but that timer may not have run yet.
        if (now := time.monotonic()) >= ticket.call.deadline or ticket.granted.done():
            self._drop(ticket)
            return
        self._dequeue(ticket)
        ticket.account.running.append(ticket)
        self.running += 1
        ticket.started, ticket.call.begun = now, True
        ticket.granted.set_result(None)

    def _release(self, ticket: Ticket) -> None:
        assert ticket.started is not None
        held, ticket.started = time.monotonic() - ticket.started, None
        self._seconds_in_slot += (held - self._seconds_in_slot) * _SMOOTHING
        ticket.account.running.remove(ticket)
        ticket.account.held -= 1
        self.running -= 1
        self._shares.close_if_idle(ticket.account)
        if self._handover and self._handover[0] is ticket:
            (_, heir), self._handover = self._handover, None
            if self.position(heir):
                self._grant(heir)
        self._fill_slots()

    def _fill_slots(self) -> None:
        while self.waiting and self.running < self.slots:
            self._grant(min(self._shares.backlogged(), key=_projected_time).queue[0])
        self._balance_soon()

    def _balance_soon(self) -> None:
        """Look once after all the tokens of a step, when their readers wait for the next."""
        if self.waiting and len(self._shares) > 1 and not self._balancing:
            self._balancing = True
            asyncio.get_running_loop().call_soon(self._balance)

    def _balance(self) -> None:
        """Preempt one ticket if another tenant is owed its slot. The handover leads to the next."""
        self._balancing = False
        if self._handover or not self.waiting:
            return
        neediest = min(self._shares.backlogged(), key=_projected_time)
        debt = self._shares.debt
        newcomer = next((t for t in self._newcomers if debt(t.account) <= _MAX_DEBT_TOKENS), None)
        for account in sorted(self._shares, key=_projected_time, reverse=True):
            for ticket in _preemption_order(account):
                if not ticket.preempt:
                    continue
                if newcomer and _yields_to_newcomer(ticket, newcomer.account):
                    self._handover = ticket, newcomer
                elif _yields_to(ticket, neediest):
                    self._handover = ticket, neediest.queue[0]
                else:
                    continue
                ticket.preempt()
                return


def queue_full(message: str, seconds_until_room: float) -> CallError:
    seconds = min(max(seconds_until_room, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)
    return overloaded(f"{message}; try another replica", seconds)


def _projected_time(account: _Account, more_slots: int = 0) -> float:
    slots = len(account.running) + more_slots
    return account.virtual_time + slots * QUANTUM_TOKENS / account.tenant.share


def _preemption_order(account: _Account) -> list[Ticket]:
    """The lowest priority goes first, and of equals the last to have started.

    The ticket that has been stalled the longest goes last, so that every prefill comes to an end.
    """
    stalled = (t for t in account.running if t.stalled_since < math.inf and not t.tokens)
    spared = min(stalled, key=lambda ticket: ticket.stalled_since, default=None)
    newest_first = account.running[::-1]
    return sorted(newest_first, key=lambda ticket: (ticket is spared, ticket.call.priority))


def _yields_to_newcomer(ticket: Ticket, newcomer: _Account) -> bool:
    """A tenant's first call starts at once, unless another's only slot has just begun."""
    has_spare = len(ticket.account.running) > 1
    return ticket.account is not newcomer and (has_spare or ticket.tokens >= QUANTUM_TOKENS)


def _yields_to(ticket: Ticket, other: _Account) -> bool:
    """A slot moves only if its tenant would still be ahead, so it does not move straight back.

    A tenant that has no more than its share of the slots first gets each one's time slice.
    """
    own = ticket.account
    if _projected_time(own, -1) < _projected_time(other, +1):
        return False
    own_slots = (len(own.running) - 1) / own.tenant.share
    has_surplus = own_slots >= (len(other.running) + 1) / other.tenant.share
    return has_surplus or ticket.tokens >= ticket.time_slice
