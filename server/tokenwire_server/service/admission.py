"""Admission control decides who runs, who waits and who is refused."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import dataclass, field

from tokenwire_server.core.errors import CallError, Reason, overloaded

RETRY_SECONDS = (0.05, 2.0)  # A refused caller is told to wait for a time between these.
_SMOOTHING = 0.1


@dataclass(eq=False, slots=True)
class Ticket:
    """A place in the queue, and then a slot. Whoever gets one must give it to `leave`."""

    priority: int
    deadline: float  # It is on the monotonic clock.
    turn: asyncio.Future[None] = field(default_factory=asyncio.Future)
    overtaken: int = 0
    started: float | None = None


class Admission:
    """It belongs to the event loop. Nothing in it awaits, so a count is never out of date."""

    def __init__(self, slots: int, max_queue: int) -> None:
        self.slots = slots
        self.running = 0
        self._max_queue = max_queue
        self._queue: list[Ticket] = []  # It is empty unless every slot is taken.
        self._seconds_in_slot = 0.0  # This is a moving average.

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def check_room(self, count: int = 1) -> None:
        if self.running + self.waiting + count > self.slots + self._max_queue:
            least, most = RETRY_SECONDS
            until_next_leaves = min(max(self._seconds_in_slot / self.slots, least), most)
            message = f"{self.running} requests run and {self.waiting} wait; try another replica"
            raise overloaded(message, until_next_leaves)

    def enter(self, priority: int, deadline: float = math.inf) -> Ticket:
        self.check_room()
        ticket, place = Ticket(priority, deadline), len(self._queue)
        # Nobody is overtaken more often than the queue is long, so nobody starves.
        while place and (ahead := self._queue[place - 1]).priority < priority:
            if ahead.overtaken >= self._max_queue:
                break
            ahead.overtaken += 1
            place -= 1
        self._queue.insert(place, ticket)
        self._fill_slots()
        return ticket

    def leave(self, ticket: Ticket) -> None:
        if ticket.started is not None:
            self.running -= 1
            held = time.monotonic() - ticket.started
            self._seconds_in_slot += (held - self._seconds_in_slot) * _SMOOTHING
            self._fill_slots()
        elif place := self.position(ticket):
            del self._queue[place - 1]

    def position(self, ticket: Ticket) -> int:
        """Return the place in the queue, from 1, or 0 for a ticket that is not waiting."""
        if ticket.started is None:
            with suppress(ValueError):
                return self._queue.index(ticket) + 1
        return 0

    def refuse_waiting(self, reason: Reason, message: str) -> None:
        for ticket in self._queue:
            if not ticket.turn.done():
                ticket.turn.set_exception(CallError(reason, message))
        self._queue.clear()

    def _fill_slots(self) -> None:
        while self._queue and self.running < self.slots:
            ticket, now = self._queue.pop(0), time.monotonic()
            # The service cancels a call at its deadline, but that timer may not have run yet.
            if now < ticket.deadline and not ticket.turn.done():
                ticket.started = now
                self.running += 1
                ticket.turn.set_result(None)
