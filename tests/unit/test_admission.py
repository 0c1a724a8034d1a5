"""The queue's order and its bounds, under any arrivals and departures."""

import asyncio
import time
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenwire_server.core.errors import CallError
from tokenwire_server.service.admission import Admission


@given(
    slots=st.integers(1, 3),
    max_queue=st.integers(0, 6),
    events=st.lists(st.tuples(st.booleans(), st.integers(0, 9)), max_size=120),
)
def test_bounds_hold_and_nobody_is_overtaken_more_often_than_the_queue_is_long(
    slots, max_queue, events
):
    async def run():
        admission, inside, overtaken = Admission(slots, max_queue), [], Counter()
        for arrives, number in events:
            waiting = [ticket for ticket in inside if not ticket.turn.done()]
            if arrives and len(inside) == slots + max_queue:
                with pytest.raises(CallError, match="try another replica"):
                    admission.enter(number)
            elif arrives:
                inside.append(admission.enter(number))
            elif inside:
                admission.leave(inside.pop(number % len(inside)))
            for place, ticket in enumerate(waiting):
                if ticket.turn.done():
                    earlier = [other for other in waiting[:place] if not other.turn.done()]
                    assert all(other.priority < ticket.priority for other in earlier)
                    overtaken.update(earlier)
            running = sum(ticket.turn.done() for ticket in inside)
            assert running == admission.running == min(slots, len(inside))
            assert admission.waiting == len(inside) - running
        assert max(overtaken.values(), default=0) <= max_queue

    asyncio.run(run())


def test_a_flood_of_urgent_requests_starves_nobody():
    async def run():
        admission = Admission(slots=1, max_queue=4)
        running, humble, served_first = admission.enter(0), admission.enter(-1), 0
        while not humble.turn.done():
            urgent = admission.enter(100)
            admission.leave(running)
            running, served_first = urgent, served_first + urgent.turn.done()
        assert served_first == 4

    asyncio.run(run())


def test_a_slot_never_goes_to_a_request_past_its_deadline():
    async def run():
        admission = Admission(slots=1, max_queue=4)
        first, late, last = (admission.enter(0, time.monotonic() + s) for s in (999, -1, 999))
        admission.leave(first)
        assert (late.turn.done(), last.turn.done()) == (False, True)
        admission.leave(late)
        assert (admission.running, admission.waiting) == (1, 0)

    asyncio.run(run())
