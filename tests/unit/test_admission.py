"""The queue's order, its bounds and its shares, under any arrivals and departures."""

import asyncio
import time
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenwire_server.core.errors import CallError, Reason
from tokenwire_server.core.tenants import ANONYMOUS, Tenant
from tokenwire_server.service.admission import Admission, Call


def tenant(name, share=1):
    return Tenant(id=name, name=name, share=share)


def enter(admission, caller=ANONYMOUS, priority=0, **fields):
    admission.make_room(caller, 1)
    return admission.enter(Call(caller, priority, **fields))


def is_refused(ticket):
    return ticket.granted.done() and ticket.granted.exception() is not None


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
            waiting = [ticket for ticket in inside if not ticket.granted.done()]
            if arrives and len(inside) == slots + max_queue:
                with pytest.raises(CallError, match="try another replica"):
                    enter(admission, priority=number)
            elif arrives:
                inside.append(enter(admission, priority=number))
            elif inside:
                admission.leave(inside.pop(number % len(inside)))
            for place, ticket in enumerate(waiting):
                if ticket.granted.done():
                    earlier = [other for other in waiting[:place] if not other.granted.done()]
                    assert all(other.call.priority < ticket.call.priority for other in earlier)
                    overtaken.update(earlier)
            running = sum(ticket.granted.done() for ticket in inside)
            assert running == admission.running == min(slots, len(inside))
            assert admission.waiting == len(inside) - running
        assert max(overtaken.values(), default=0) <= max_queue

    asyncio.run(run())


def test_a_flood_of_urgent_requests_starves_nobody():
    async def run():
        admission = Admission(slots=1, max_queue=4)
        running, humble, served_first = enter(admission), enter(admission, priority=-1), 0
        while not humble.granted.done():
            urgent = enter(admission, priority=100)
            admission.leave(running)
            running, served_first = urgent, served_first + urgent.granted.done()
        assert served_first == 4

    asyncio.run(run())


def test_a_slot_never_goes_to_a_request_past_its_deadline():
    async def run():
        admission, now = Admission(slots=1, max_queue=4), time.monotonic()
        first, late, last = (enter(admission, deadline=now + s) for s in (999, -1, 999))
        admission.leave(first)
        assert (late.granted.done(), last.granted.done()) == (False, True)
        admission.leave(late)
        assert (admission.running, admission.waiting) == (1, 0)

    asyncio.run(run())


class Simulation:
    """An engine that gives each running ticket one token a step."""

    def __init__(self, slots, max_queue=64):
        self.admission, self.left = Admission(slots, max_queue), {}
        self.served, self.preemptions, self._preempted = Counter(), 0, []

    def call(self, caller, length, prompt=0):
        ticket = enter(self.admission, caller)
        self.left[ticket] = [length, prompt]
        return ticket

    def keep_busy(self, caller, calls, length, prompt=0):
        with suppress(CallError):
            while sum(each.call.tenant is caller for each in self.left) < calls:
                self.call(caller, length, prompt)

    async def settle(self):
        while True:
            for ticket in list(self.left):
                if is_refused(ticket):
                    del self.left[ticket]
                ticket.preempt = lambda ticket=ticket: self._preempted.append(ticket)
            await asyncio.sleep(0)
            if not self._preempted:
                return
            self.preemptions += 1
            self.admission.requeue(self._preempted.pop())

    async def step(self):
        await self.settle()
        for ticket in [each for each in self.left if each.started is not None]:
            length, prompt = self.left[ticket]
            self.left[ticket] = [length - 1, 0]
            self.served[ticket.call.tenant.name] += 1 + prompt
            ticket.tokens += 1
            self.admission.charge(ticket, 1 + prompt)
            if length == 1:
                self.admission.leave(ticket)
                del self.left[ticket]


@pytest.mark.parametrize("slots", [1, 2, 5, 16])
@pytest.mark.parametrize("shares", [(1, 1), (3, 1), (1, 9), (1, 2, 4)])
@pytest.mark.parametrize("shapes", ["long", "mixed"])
def test_busy_tenants_get_tokens_in_proportion_to_their_shares(slots, shares, shapes):
    """The tenants differ in how many calls they keep open, and in the shape of those."""
    kinds = [(10**6, 0)] * 3 if shapes == "long" else [(10**6, 0), (7, 0), (30, 60)]

    async def run():
        engine, tenants = Simulation(slots), [tenant(str(i), s) for i, s in enumerate(shares)]
        for _ in range(8000 // slots):
            for caller, calls, kind in zip(tenants, (200, 20, 20), kinds, strict=False):
                engine.keep_busy(caller, calls, *kind)
            await engine.step()
        return engine

    engine = asyncio.run(run())
    total = engine.served.total()
    for name, share in enumerate(shares):
        assert engine.served[str(name)] == pytest.approx(total * share / sum(shares), rel=0.1)
    assert engine.preemptions < total / 25


@pytest.mark.parametrize("max_queue", [0, 64])
@pytest.mark.parametrize("share", [0.01, 1])
def test_a_first_call_starts_before_the_next_step_beside_a_flood(max_queue, share):
    async def run():
        engine, flood = Simulation(16, max_queue), tenant("flood")
        for _ in range(20):
            engine.keep_busy(flood, 160, 10**6)
            await engine.step()
            assert engine.admission.running == 16
            ticket = engine.call(tenant("other", share), 1, prompt=9)
            await engine.step()
            assert ticket not in engine.left
        assert engine.served["other"] == 20 * 10

    asyncio.run(run())


@pytest.mark.parametrize("prompt", [50, 500, 3000])
def test_calls_that_come_one_at_a_time_get_no_more_than_their_share(prompt):
    async def run():
        engine, busy, serial = Simulation(4), tenant("busy", 3), tenant("serial")
        while engine.served["busy"] < 3 * 1024 + 60 * prompt:
            engine.keep_busy(busy, 8, 200)
            engine.keep_busy(serial, 1, 1, prompt)
            await engine.step()
        assert 0 < engine.served["serial"] - engine.served["busy"] / 3 < 1024 + prompt + 100

    asyncio.run(run())


def test_a_debt_is_paid_off_while_its_tenant_is_away():
    async def run():
        engine, flood, other = Simulation(4), tenant("flood"), tenant("other")
        for _ in range(3):
            for _ in range(3000 // 4):
                engine.keep_busy(flood, 8, 200)
                await engine.step()
            ticket = engine.call(other, 1, prompt=3000)
            await engine.step()
            assert ticket not in engine.left

    asyncio.run(run())


def test_an_older_call_does_not_bring_back_its_tenants_old_share():
    async def run():
        admission, begun = Admission(4, 4), Call(tenant("a", share=1))
        admission.enter(begun)
        enter(admission, tenant("a", share=7))
        assert admission.enter(begun).account.tenant.share == 7

    asyncio.run(run())


def test_a_tenant_neither_pays_for_spare_capacity_nor_saves_up_credit():
    async def run():
        engine, heavy, light = Simulation(8), tenant("heavy"), tenant("light")
        for _ in range(1000):
            engine.keep_busy(heavy, 30, 50)
            engine.keep_busy(light, 1, 10**6)
            await engine.step()
        engine.served.clear()
        for _ in range(1500):
            engine.keep_busy(heavy, 30, 50)
            engine.keep_busy(light, 30, 50)
            await engine.step()
        assert engine.served["light"] == pytest.approx(engine.served["heavy"], rel=0.1)

    asyncio.run(run())


def test_an_endless_supply_of_new_tenants_does_not_starve_a_busy_one():
    async def run():
        engine, busy = Simulation(4), tenant("busy")
        for step in range(2000):
            engine.keep_busy(busy, 8, 20)
            if len(engine.left) < 8 + 7:
                engine.call(tenant(str(step)), 20)
            await engine.step()
        assert engine.served["busy"] == pytest.approx(engine.served.total() / 8, rel=0.1)

    asyncio.run(run())


def test_a_full_queue_turns_away_the_last_call_of_the_tenant_that_holds_the_most():
    async def run():
        admission, large, small = Admission(1, 5), tenant("large"), tenant("small")
        of_large = [enter(admission, large, priority) for priority in (0, 0, -1, 0, 0, 0)]
        of_small = [enter(admission, small) for _ in range(3)]
        assert list(map(is_refused, of_large)) == [False, False, True, False, True, True]
        assert of_large[2].granted.exception().reason is Reason.QUEUE_FULL
        for caller in (large, small):
            with pytest.raises(CallError, match="try another replica"):
                enter(admission, caller)
        assert not any(map(is_refused, of_small))

    asyncio.run(run())


@given(
    slots=st.integers(1, 3),
    max_queue=st.integers(0, 4),
    events=st.lists(st.tuples(st.sampled_from("aabcd-."), st.integers(1, 60)), max_size=80),
)
def test_among_tenants_no_slot_idles_and_no_call_that_has_begun_is_refused(
    slots, max_queue, events
):
    async def run():
        engine, tickets = Simulation(slots, max_queue), []
        admission = engine.admission
        for name, number in events:
            if name == "-" and engine.left:
                admission.leave(ticket := list(engine.left)[number % len(engine.left)])
                del engine.left[ticket]
            elif name == ".":
                for _ in range(number):
                    await engine.step()
            elif name != "-":
                with suppress(CallError):
                    tickets.append(engine.call(tenant(name, "abcd".index(name) + 1), number))
            await engine.settle()
            assert admission.running == min(slots, len(engine.left))
            assert admission.running + admission.waiting == len(engine.left)
            assert len(engine.left) < 2 * (slots + max_queue) + 1
        assert not [each for each in tickets if each.call.begun and is_refused(each)]

    asyncio.run(run())
