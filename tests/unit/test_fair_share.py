"""Tenants take turns at a semaphore, and none can use up a quota."""

import random
import time
import tracemalloc

from tokenwire_server.core.fair_share import FairQuota, FairSemaphore


def request_all(semaphore, tenants):
    return [semaphore.request(tenant, time.monotonic()) for tenant in tenants]


def order_of_service(semaphore, permits):
    waiting, order = list(permits), []
    while waiting:
        [granted] = [permit for permit in waiting if permit.done()]
        waiting.remove(granted)
        order.append(granted)
        semaphore.release(granted)
    return order


def test_tenants_are_served_in_rotation():
    semaphore = FairSemaphore(1)
    order = order_of_service(semaphore, request_all(semaphore, "aaaaabbc"))
    assert "".join(permit.tenant for permit in order) == "abcabaaa"


def test_a_tenant_that_is_alone_has_every_permit_until_another_asks():
    semaphore = FairSemaphore(3)
    flood = request_all(semaphore, "aaaaa")
    assert [permit.done() for permit in flood] == [True] * 3 + [False] * 2
    [other] = request_all(semaphore, "b")
    semaphore.release(flood[0])
    assert other.done()
    assert not flood[3].done()


def test_a_tenants_oldest_call_goes_first():
    semaphore = FairSemaphore(1)
    permits = [semaphore.request("a", arrived) for arrived in (5, 9, 2, 7)]
    assert [permit.arrived for permit in order_of_service(semaphore, permits)] == [5, 2, 7, 9]


def test_no_permit_is_lost_or_made_whatever_the_order_of_releases():
    chance, semaphore, permits = random.Random(0), FairSemaphore(3), []
    for _ in range(2000):
        if not permits or chance.random() < 0.5:
            permits += request_all(semaphore, chance.choice("abcd"))
        else:
            permit = permits.pop(chance.randrange(len(permits)))
            for _ in range(chance.randint(1, 2)):
                semaphore.release(permit)
        assert sum(permit.done() for permit in permits) == min(len(permits), 3)
        assert semaphore.waiting == max(len(permits) - 3, 0)


def test_each_flood_leaves_room_in_a_quota_for_the_next_tenant():
    quota = FairQuota(16)
    taken = [sum(quota.acquire(tenant) for _ in range(100)) for tenant in "abcdefg"]
    assert taken == [16, 8, 4, 2, 1, 1, 0]


def test_floods_come_to_equal_parts_of_a_quota_as_their_work_ends():
    quota, held = FairQuota(16), dict.fromkeys("abc", 0)
    for tenant in "abc" * 20:
        if held[tenant]:
            quota.release(tenant)
            held[tenant] -= 1
        for each in held:
            held[each] += sum(quota.acquire(each) for _ in range(20))
    assert max(held.values()) - min(held.values()) <= 1


def test_tenants_without_work_leave_nothing_behind():
    semaphore, quota = FairSemaphore(1), FairQuota(1)
    tracemalloc.start()
    try:
        for number in range(2000):
            granted, waiting = request_all(semaphore, [f"a{number}", f"b{number}"])
            semaphore.withdraw(waiting)
            semaphore.release(granted)
            assert quota.acquire(granted.tenant)
            assert not quota.acquire(granted.tenant)
            quota.release(granted.tenant)
        assert tracemalloc.get_traced_memory()[0] < 50_000
    finally:
        tracemalloc.stop()
