"""Whose turn it is and who gives way, against a real Redis."""

import asyncio
import random

import pytest

from cleave.errors import Overloaded
from tests.cluster.site import eventually


async def settle(*gateways):
    """Reports what has been served, and waits until the exchanges that follow from that are over."""
    for gateway in gateways:
        gateway.account.review()
    await asyncio.sleep(0)
    while not all(gateway._due._waiters and not gateway._due.is_set() for gateway in gateways):
        await asyncio.sleep(0.001)


@pytest.mark.parametrize("caller", ["a", "b"])
@pytest.mark.parametrize("each", [1, 100])
async def test_a_heavy_request_has_an_idle_cluster_and_gives_a_newcomer_a_slot(site, caller, each):
    await site.whole(slots=8)
    heavy = site.request(await site.gateway(), choices=100, each=each)
    await eventually(lambda: heavy.slots == 8)
    short = site.request(await site.gateway(), caller=caller)
    await short.placed()
    await eventually(lambda: heavy.slots == 7)
    short.end()
    await eventually(lambda: heavy.slots == 8)


@pytest.mark.parametrize("caller", ["a", "b"])
async def test_two_heavy_requests_halve_the_slots(site, caller):
    await site.whole(slots=8)
    gateway = await site.gateway()
    first = site.request(gateway, choices=100)
    await first.placed()
    second = site.request(gateway, choices=100, each=1, caller=caller)
    await settle(gateway)
    assert (first.slots, second.slots) == (4, 4)


async def test_priority_takes_its_own_callers_slots_and_not_anothers(site):
    await site.whole(slots=8)
    gateway = await site.gateway()
    own, others = site.request(gateway, choices=100), site.request(gateway, choices=100, caller="b", priority=9)
    await settle(gateway)
    urgent = site.request(gateway, choices=100, priority=-9)
    await settle(gateway)
    assert (urgent.slots, own.slots, others.slots) == (4, 0, 4)


async def test_single_requests_of_one_caller_wait_their_turn_but_give_way_to_another_caller(site):
    await site.whole(slots=4)
    gateway = await site.gateway()
    singles = [site.request(gateway) for _ in range(6)]
    await settle(gateway)
    assert [single.slots for single in singles] == [1, 1, 1, 1, 0, 0]
    await site.request(gateway, caller="b").placed()
    assert [single.slots for single in singles] == [1, 1, 1, 0, 0, 0]


async def test_a_caller_cannot_fill_the_queue_for_another(site):
    await site.whole(slots=1)
    gateway = await site.gateway()
    await site.request(gateway).placed()
    flood = [await site.request(gateway).queued() for _ in range(3)]
    await site.request(gateway, caller="b").queued()
    assert [type(each.error) for each in flood] == [type(None), type(None), Overloaded]
    with pytest.raises(Overloaded):
        await site.request(gateway, caller="b").placed()


async def test_a_caller_saves_nothing_up_while_it_asks_for_little(site):
    await site.whole(slots=8)
    gateway = await site.gateway()
    modest, heavy = site.request(gateway), site.request(gateway, choices=100, caller="b")
    await settle(gateway)
    heavy.claim.count(generated_tokens=1_000_000)
    await settle(gateway)
    burst = site.request(gateway, choices=100)
    await settle(gateway)
    assert (modest.slots + burst.slots, heavy.slots) == (4, 4)


async def test_callers_get_equal_tokens_though_one_gets_fewer_from_a_slot(site):
    await site.whole(slots=16)
    gateways = [await site.gateway() for _ in range(2)]
    rates = {site.request(gateways[0], choices=100): 12, site.request(gateways[1], choices=100, caller="b"): 8}
    served = dict.fromkeys(rates, 0)
    for _ in range(150):
        await settle(*gateways)
        for request, rate in rates.items():
            served[request] += rate * request.slots
            request.claim.count(generated_tokens=rate * request.slots)
    assert min(served.values()) > 0.95 * max(served.values())  # equal slots would give two thirds
    assert sum(request.preemptions for request in rates) < 40


@pytest.mark.parametrize("seed", range(3))
async def test_any_traffic_keeps_within_each_workers_slots_wastes_none_and_leaves_nothing(site, redis, seed):
    chance, live = random.Random(seed), []
    await site.join("postprocessor")
    workers = [await site.join("decode", slots) for slots in (1, 3, 5)]
    gateways = [await site.gateway(max_queued_requests=100) for _ in range(2)]
    for _ in range(150):
        for _ in range(chance.randint(1, 3)):
            if chance.random() > len(live) / 8:
                shape = {"choices": chance.choice([1, 1, 4, 20]), "each": chance.choice([1, 3, 20])}
                owner = {"caller": chance.choice("abc"), "priority": chance.choice([0, 0, 1])}
                live.append(site.request(chance.choice(gateways), **shape, **owner))
            elif (request := chance.choice(live)).slots and chance.random() < 0.7:
                request.claim.count(prompt_tokens=chance.randrange(1000))
                request.renew()
            else:
                live.remove(request)
                request.end()
        for _ in range(2):  # the second reads what one gateway's last call did to the other
            await settle(*gateways)
        tickets = [ticket for request in live for ticket in request.claim.held.values()]
        for worker in workers:
            held = sum(ticket.slots for ticket in tickets if ticket.placement.decode == worker)
            assert held == int(redis.client.hget(redis.key("load"), worker.peer.id) or 0) <= worker.slots
        assert sum(request.slots for request in live) == min(9, sum(request.choices for request in live))
    for request in live:
        request.end()
    await eventually(lambda: not redis.claims())
