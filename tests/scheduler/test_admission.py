"""Admission and placement, against a real Redis."""

import asyncio
import contextlib
import signal
import sys

import pytest

from cleave.errors import Overloaded, PeerLost, Unavailable
from cleave.gateway.recovery import Missing, Recovery
from cleave.scheduler.admission import Scheduler
from cleave.scheduler.service import new_member
from cleave.scheduler.store import Store
from cleave.scheduler.ticket import Need, Ticket
from cleave.settings import Settings
from tests.cluster.launch import Process, Redis, until

TEXT = Need("decode", "m", tokens=10)


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


class Site:
    """Members that only beat, and the gateways' real schedulers."""

    def __init__(self, url, stack):
        self.settings = Settings(redis_url=url, max_queued_requests=3)
        self.store = Store(self.settings)
        self.members = []
        self._stack = stack
        stack.push_async_callback(self.store.close)
        stack.callback(asyncio.create_task(self._beat()).cancel)

    async def _beat(self):
        while True:
            await asyncio.sleep(0.3)
            for member in list(self.members):
                with contextlib.suppress(Exception):
                    await self.store.beat(member)

    async def join(self, role, slots=0, fingerprint="", model="m"):
        member = new_member(role)
        member.model_key, member.slots = model, slots
        member.fingerprint = fingerprint or ("f" if slots else "")
        self.members.append(member)
        await self.store.beat(member)
        return member

    async def whole(self, slots):
        return [await self.join("postprocessor"), await self.join("decode", slots), await self.join("prefill", 8)]

    async def gateway(self, **changes):
        scheduler = Scheduler(self.settings.model_copy(update=changes), new_member("gateway"))
        return await self._stack.enter_async_context(scheduler)

    def request(self, gateway, need=TEXT, priority=0):
        request = Held(gateway, need, priority)
        self._stack.callback(request.task.cancel)
        return request


class Held:
    """A request that keeps its slot until it is ended."""

    def __init__(self, gateway, need, priority):
        self.placed = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._run(gateway, need, priority))

    async def _run(self, gateway, need, priority):
        with gateway.ticket(1, priority) as ticket:
            try:
                self.placed.set_result(await gateway.place(ticket, need))
            except Overloaded as error:
                self.placed.set_exception(error)
                return
            await asyncio.Future()

    def end(self):
        self.task.cancel()


@pytest.fixture
def redis():
    with Redis() as server:
        yield server


@pytest.fixture
async def site(redis):
    async with contextlib.AsyncExitStack() as stack:
        yield Site(redis.url, stack)


def queued(redis):
    return redis.client.zcard("cleave:queue")


async def test_gateways_share_one_limit_and_one_queue_in_priority_order(site, redis):
    await site.whole(slots=1)
    one, two = await site.gateway(), await site.gateway()
    running = site.request(one)
    await running.placed
    waiting = []
    for gateway, priority in ((one, 5), (two, 5), (two, -1)):
        waiting.append(site.request(gateway, priority=priority))
        await eventually(lambda: queued(redis) == len(waiting))
    with pytest.raises(Overloaded, match="queue is full"):
        await site.request(one).placed

    for turn in (2, 0, 1):
        running.end()
        running = waiting[turn]
        await running.placed
        assert [each for each in waiting if each.placed.done() and not each.task.done()] == [running]
    running.end()
    await eventually(lambda: not redis.claims())


async def test_a_wait_in_the_queue_ends_at_its_timeout(site, redis):
    await site.whole(slots=1)
    gateway = await site.gateway(queue_timeout=0.05)
    await site.request(gateway).placed
    with pytest.raises(Overloaded, match="No slot came free"):
        await site.request(gateway).placed
    await eventually(lambda: queued(redis) == 0)


async def test_load_spreads_and_a_cached_prefix_draws_its_chat_back(site):
    await site.whole(slots=8)
    await site.join("decode", 8)
    gateway = await site.gateway()
    chats = [[bytes([chat, block]) * 8 for block in range(40)] for chat in range(2)]

    async def decode_for(blocks):
        return (await site.request(gateway, Need("decode", "m", 10, blocks)).placed).decode.peer.id

    homes = [await decode_for(chat[:21]) for chat in chats]
    assert homes[0] != homes[1]
    assert [await decode_for(chat) for chat in (chats[1], chats[1], chats[0])] == [homes[1], homes[1], homes[0]]


async def test_workers_are_paired_only_by_fingerprint(site):
    await site.join("postprocessor")
    old, new = await site.join("decode", 8, "old"), await site.join("decode", 8, "new")
    prefill = await site.join("prefill", 8, "new")
    await site.join("decode", 8, "foreign", model="another")
    gateway = await site.gateway()

    async def place(workers, fingerprint):
        return await site.request(gateway, Need(workers, "m", 10, fingerprint=fingerprint)).placed

    alone = await place("decode", "old")
    assert (alone.decode, alone.prefill) == (old, None)
    for _ in range(3):
        paired = await place("both", "")
        assert (paired.decode, paired.prefill) == (new, prefill)
    assert await place("both", "old") is None
    assert await place("decode", "foreign") is None


async def test_draining_and_suspect_members_get_no_work(site):
    _, draining, _ = await site.whole(slots=8)
    suspect, sound = await site.join("decode", 8), await site.join("decode", 8)
    draining.draining = True
    await site.store.beat(draining)
    gateway = await site.gateway()
    for _ in range(4):
        gateway.roster.suspect(suspect.peer.id)
        assert (await site.request(gateway).placed).decode == sound


async def test_a_repeated_call_counts_once_and_a_dead_gateways_slots_are_freed(site, redis):
    await site.whole(slots=2)
    dead = new_member("gateway")
    await site.store.beat(dead)
    ticket = Ticket(f"1@{dead.peer.id}", weight=2, priority=0, max_queued=0)
    for _ in range(2):
        await site.store.place(ticket, TEXT, [])
    assert redis.client.hget("cleave:load", "*") == b"2"

    waiting = site.request(await site.gateway())
    await eventually(lambda: queued(redis) == 1)
    assert (await waiting.placed).decode is not None
    assert redis.client.hget("cleave:load", "*") == b"1"


async def test_a_flushed_redis_gets_its_slots_and_queue_back(site, redis):
    await site.whole(slots=1)
    gateway = await site.gateway()
    running = site.request(gateway)
    await running.placed
    waiting = site.request(gateway)
    await eventually(lambda: queued(redis) == 1)
    redis.client.flushall()
    await eventually(lambda: queued(redis) == 1 and redis.client.hget("cleave:load", "*") == b"1")
    assert not waiting.placed.done()
    running.end()
    await waiting.placed
    waiting.end()
    await eventually(lambda: not redis.claims())


async def test_without_redis_the_limit_and_the_queue_still_hold(site, redis):
    _, decode, prefill = await site.whole(slots=1)
    gateway = await site.gateway(max_queued_requests=1)
    redis.process.send_signal(signal.SIGSTOP)
    running = site.request(gateway)
    placement = await running.placed
    assert (placement.decode, placement.prefill) == (decode, prefill)
    waiting = site.request(gateway)
    with pytest.raises(Overloaded):
        await site.request(gateway).placed
    assert not waiting.placed.done()
    running.end()
    await waiting.placed

    redis.process.send_signal(signal.SIGCONT)
    waiting.end()
    await gateway.change()
    await gateway.change()
    await eventually(lambda: not redis.claims())


async def test_the_embedded_redis_runs_the_same_script(tmp_path_factory):
    path = tmp_path_factory.mktemp("r") / "s"
    with Process([sys.executable, "-m", "cleave.scheduler.embedded", path]):
        until(path.exists)
        async with contextlib.AsyncExitStack() as stack:
            site = Site(f"unix://{path}", stack)
            _, decode, _ = await site.whole(slots=1)
            gateway = await site.gateway()
            running = site.request(gateway, Need("decode", "m", 10, [b"a" * 16, b"b" * 16]))
            waiting = site.request(gateway)
            assert (await running.placed).decode == decode
            probe = new_member("gateway")
            await site.store.beat(probe)
            # Only Redis knows of this other gateway, so the answer shows that Redis holds the running request.
            assert (await site.store.place(Ticket(f"1@{probe.peer.id}", 1, 0, 0), TEXT, [])).value == "full"
            running.end()
            assert (await waiting.placed).decode == decode


async def test_what_waits_for_a_prefill_worker_leaves_its_slot_to_text(site, redis):
    await site.join("postprocessor")
    decode = await site.join("decode", 1)
    gateway = await site.gateway()
    waiting = [site.request(gateway, Need(workers, "m", 10)) for workers in ("prefill", "both")]
    assert [await each.placed for each in waiting] == [None, None]
    text = site.request(gateway)
    assert (await text.placed).decode == decode
    for each in (*waiting, text):
        each.end()
    await eventually(lambda: not redis.claims())


async def test_a_cluster_started_without_prefill_refuses_what_needs_it_at_once(site):
    gateway = await site.gateway(prefill=0)
    with gateway.ticket(1, 0) as ticket, pytest.raises(Unavailable, match="--prefill 0"):
        await gateway.place(ticket, Need("both", "m", 10))


async def test_a_reply_that_has_begun_is_never_refused(site, redis):
    await site.whole(slots=1)
    gateway = await site.gateway(queue_timeout=0, max_queued_requests=0)
    running = site.request(gateway)
    await running.placed
    with gateway.ticket(1, 0, refusable=False) as ticket:
        placing = asyncio.create_task(gateway.place(ticket, TEXT))
        await eventually(lambda: queued(redis) == 1)
        running.end()
        assert (await placing).decode is not None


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


async def test_a_cached_prefix_does_not_draw_a_job_to_another_revision(site):
    decodes = {}
    for model in ("old", "new"):
        await site.join("postprocessor", model=model)
        decodes[model] = await site.join("decode", 8, model=model)
    gateway, blocks = await site.gateway(), [bytes([block]) * 16 for block in range(32)]
    for model, decode in decodes.items():
        assert (await site.request(gateway, Need("decode", model, 10, blocks)).placed).decode == decode
