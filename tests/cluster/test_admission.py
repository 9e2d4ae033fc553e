"""Admission and placement, against a real Redis."""

import asyncio
import contextlib
import signal
import sys
from collections import Counter
from dataclasses import replace

import pytest

from cleave.cluster.changes import Changes
from cleave.cluster.service import new_member
from cleave.cluster.ticket import Claim, Missing, Ticket
from cleave.errors import ContextLengthExceeded, Overloaded, PeerLost, Unavailable
from cleave.gateway.recovery import Recovery
from tests.cluster.launch import Process, until
from tests.cluster.site import TEXT, Site, eventually


def load(redis, member):
    return int(redis.client.hget(redis.key("load"), member.peer.id) or 0)


def asking(gateway, slots):
    changes, claim = Changes(""), Claim(f"1@{gateway.peer.id}", "a", 0)
    changes.ask(Ticket(f"{claim.name}/1", claim, replace(TEXT, slots=slots)))
    return changes.take()


async def test_gateways_share_one_limit_and_one_queue_in_priority_order(site, redis):
    await site.whole(slots=1)
    one, two = await site.gateway(), await site.gateway()
    running = site.request(one, priority=-1)
    await running.placed()
    waiting = [await site.request(gateway, priority=n).queued() for gateway, n in ((one, 5), (two, 5), (two, -1))]
    with pytest.raises(Overloaded, match="queue is full"):
        await site.request(one).placed()

    for turn in (2, 0, 1):
        running.end()
        running = waiting[turn]
        await running.placed()
        assert [each for each in waiting if each.slots] == [running]
    running.end()
    await eventually(lambda: not redis.claims())


async def test_a_full_queue_refuses_only_its_own_models_requests(site):
    await site.whole(slots=1)
    await site.join("postprocessor", model="other")
    await site.join("decode", 1, model="other")
    gateway, other = await site.gateway(max_queued_requests=1), replace(TEXT, model_key="other")
    for need in (TEXT, other):
        await site.request(gateway, need).placed()
        await site.request(gateway, need).queued()
        with pytest.raises(Overloaded, match="queue is full"):
            await site.request(gateway, need).placed()


async def test_a_wait_in_the_queue_ends_at_its_timeout(site, redis):
    await site.whole(slots=1)
    gateway = await site.gateway(queue_timeout=0.05)
    await site.request(gateway).placed()
    with pytest.raises(Overloaded, match="No slot came free"):
        await site.request(gateway).placed()
    await eventually(lambda: not redis.queued())


@pytest.mark.parametrize(("each", "spread"), [(1, [4, 4, 4]), (3, [3, 3, 6]), (12, [4, 8])])
async def test_prompts_spread_over_the_workers_and_choices_stay_together_within_their_slots(site, each, spread):
    await site.whole(slots=8)
    await site.join("decode", 8)
    await site.join("decode", 8)
    request = site.request(await site.gateway(), choices=12, each=each)
    await eventually(lambda: request.slots == 12)
    taken = Counter()
    for ticket in request.claim.held.values():
        taken[ticket.placement.decode.peer.id] += ticket.slots
    assert sorted(taken.values()) == spread


async def test_workers_are_paired_only_by_fingerprint(site):
    await site.join("postprocessor")
    old, new = await site.join("decode", 8, "old"), await site.join("decode", 8, "new+sampling")
    prefill = await site.join("prefill", 8, "new")
    await site.join("decode", 8, "foreign", model="another")
    gateway = await site.gateway()

    async def place(workers, fingerprint):
        return await site.request(gateway, replace(TEXT, workers=workers, fingerprint=fingerprint)).placed()

    alone = await place("decode", "old")
    assert (alone.decode, alone.prefill) == (old, None)
    for _ in range(3):
        paired = await place("both", "")
        assert (paired.decode, paired.prefill) == (new, prefill)
    for lacking in (("both", "old"), ("decode", "foreign")):
        with pytest.raises(Missing):
            await place(*lacking)


async def test_a_request_that_only_a_full_worker_can_run_holds_up_no_other(site):
    await site.join("postprocessor")
    await site.join("decode", 1, "old")
    new = await site.join("decode", 1, "new")
    gateway, pinned = await site.gateway(), replace(TEXT, fingerprint="old")
    await site.request(gateway, pinned).placed()
    await site.request(gateway, pinned).queued()
    assert (await site.request(gateway).placed()).decode == new


async def test_members_get_no_work_that_they_cannot_do(site):
    _, draining, prefill = await site.whole(slots=8)
    suspect, sound = await site.join("decode", 8), await site.join("decode", 8)
    for role in ("decode", "prefill"):
        await site.join(role, 8, secret_tag="other")
        await site.join(role, 8, max_model_len=9)
    draining.draining = True
    await site.store.beat(draining)
    gateway = await site.gateway()
    for _ in range(6):
        gateway.roster.failures.note(suspect.peer.id, "It cannot be reached.")
        placement = await site.request(gateway).placed()
        assert (placement.decode, placement.prefill) == (sound, prefill)
    with pytest.raises(ContextLengthExceeded, match=r"decode-\w+, has --max-model-len 1000"):
        await site.request(gateway, replace(TEXT, length=1001)).placed()


async def test_a_repeated_call_counts_once_and_a_dead_gateways_slots_are_freed(site, redis):
    _, decode, _ = await site.whole(slots=1)
    dead = new_member("gateway")
    await site.store.beat(dead)
    await site.store.exchange(dead.peer.id, 1, "", whole=True)
    first, again = [await site.store.exchange(dead.peer.id, 2, asking(dead, 2)) for _ in range(2)]
    assert ([(event.kind, event.slots) for event in first], again) == ([("granted", 1)], None)

    waiting = await site.request(await site.gateway()).queued()
    assert (await waiting.placed()).decode == decode
    assert load(redis, decode) == 1


async def test_a_flushed_redis_gets_its_slots_and_queue_back(site, redis):
    _, decode, _ = await site.whole(slots=1)
    gateway = await site.gateway()
    running = site.request(gateway)
    await running.placed()
    waiting = await site.request(gateway).queued()
    redis.client.flushall()
    await eventually(lambda: redis.queued() == 1 and load(redis, decode) == 1)
    assert not waiting.slots
    running.end()
    await waiting.placed()
    waiting.end()
    await eventually(lambda: not redis.claims())


async def test_without_redis_the_limit_the_queue_and_the_shares_still_hold(site, redis):
    _, decode, prefill = await site.whole(slots=2)
    gateway = await site.gateway(max_queued_requests=1)
    redis.process.send_signal(signal.SIGSTOP)
    heavy = site.request(gateway, choices=2)
    placement = await heavy.placed()
    assert (placement.decode, placement.prefill) == (decode, prefill)
    other = site.request(gateway, caller="b")
    await other.placed()
    assert heavy.slots == 1
    waiting = await site.request(gateway).queued()
    with pytest.raises(Overloaded):
        await site.request(gateway).placed()
    other.end()
    await waiting.placed()

    redis.process.send_signal(signal.SIGCONT)
    await eventually(lambda: load(redis, decode) == 2)
    heavy.end()
    waiting.end()
    await eventually(lambda: not redis.claims())


async def test_the_embedded_redis_runs_the_same_script(tmp_path_factory):
    path = tmp_path_factory.mktemp("r") / "s"
    with Process([sys.executable, "-m", "cleave.cluster.embedded", path]):
        until(path.exists)
        async with contextlib.AsyncExitStack() as stack:
            site = Site(f"unix://{path}", stack)
            _, decode, _ = await site.whole(slots=1)
            running = site.request(await site.gateway(), replace(TEXT, block_hashes=[b"a" * 16, b"b" * 16]))
            assert (await running.placed()).decode == decode
            # The gateways meet only in Redis, so this wait shows that Redis holds the running request.
            waiting = await site.request(await site.gateway()).queued()
            running.end()
            assert (await waiting.placed()).decode == decode


async def test_embeddings_take_prefills_slots_and_leave_decodes(site):
    _, decode, prefill = await site.whole(slots=1)
    gateway = await site.gateway()
    pooling = site.request(gateway, replace(TEXT, workers="prefill"), choices=20)
    assert (await pooling.placed()).worker == prefill
    assert (await site.request(gateway).placed()).worker == decode
    assert pooling.slots == 8


async def test_a_model_started_without_prefill_refuses_what_needs_it_at_once(site):
    await site.join("preprocessor", model_names=["chat"], without_prefill=True)
    with pytest.raises(Unavailable, match="--prefill 0") as refused:
        await site.request(await site.gateway(), replace(TEXT, workers="both")).placed()
    assert refused.value.param == "model"  # by which run-batch knows that waiting is of no use


async def test_a_reply_that_has_begun_is_never_refused(site):
    await site.whole(slots=1)
    gateway = await site.gateway(queue_timeout=0, max_queued_requests=0)
    begun = site.request(gateway)
    await begun.placed()
    urgent = site.request(gateway, priority=-1)
    await urgent.placed()
    for _ in range(2):
        await gateway.change()
    assert not begun.slots
    urgent.end()
    await begun.placed()


async def test_a_request_on_probation_does_not_hold_others_up_while_it_waits_for_a_member(site):
    gateway, probation = await site.gateway(), asyncio.Lock()

    def recovering(*outcomes, then):
        left = list(outcomes)

        async def attempt():
            if outcome := left.pop() if left else then:
                raise outcome
            return "served"

        return Recovery(None, site.settings, gateway, probation).persist(attempt)

    deaths = [PeerLost("gone")] * 2
    stuck = asyncio.create_task(recovering(*deaths, then=Missing("prefill worker")))
    await gateway.change()
    assert await recovering(*deaths, then=None) == "served"
    assert stuck.cancel()
