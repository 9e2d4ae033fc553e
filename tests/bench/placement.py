"""Placement in a real Redis: the cache hits that it gets for multi-turn chats, and its time among 1,000 workers.

The workers are their real block pools alone; no model runs.
"""

import random
import statistics
import time
from collections import Counter, deque

import uvloop

from cleave.cluster.changes import Changes
from cleave.cluster.service import new_member
from cleave.cluster.store import Store
from cleave.cluster.ticket import Claim, Need, Ticket
from cleave.kv.hashes import block_hashes
from cleave.kv.pool import BlockPool
from cleave.settings import Settings
from cleave.v1.job_pb2 import Job
from tests.bench.measure import table
from tests.cluster.launch import Redis

BLOCK, WORKER_BLOCKS, IN_FLIGHT = 16, 2500, 24


def turns(chance, chats=80, count=3000):
    """(prompt, reply). Chats share one of three system prompts, last up to 8 turns, and are then replaced."""

    def words(low, high):
        return [chance.randrange(50_000) for _ in range(chance.randint(low, high))]

    systems = [words(200, 400) for _ in range(3)]
    histories, left = [[] for _ in range(chats)], [0] * chats
    idle = deque(range(chats))
    for _ in range(count):
        chat = idle[pick := chance.randrange(chats - IN_FLIGHT)]  # not one whose last turn is still running
        del idle[pick]
        idle.append(chat)
        if not left[chat]:
            histories[chat], left[chat] = chance.choice(systems), chance.randint(2, 8)
        prompt, reply = histories[chat] + words(20, 200), words(50, 300)
        histories[chat], left[chat] = prompt + reply, left[chat] - 1
        yield prompt, reply


class Site:
    def __init__(self, store, decodes, prefills=0):
        self.store, self.gateway = store, new_member("gateway")
        self.members = [new_member(role) for role in ["postprocessor"] + ["decode"] * decodes + ["prefill"] * prefills]
        for member in self.members:
            member.model_key, member.fingerprint, member.max_model_len = "m", "f", 8192
            member.slots = 0 if member.role == "postprocessor" else 64
        self._beaten = self._turn = 0
        self._changes = Changes("")

    async def beat(self):
        if time.monotonic() - self._beaten > 1.5:
            self._beaten = time.monotonic()
            for member in (*self.members, self.gateway):
                await self.store.beat(member)

    async def place(self, hashes):
        claim = Claim(f"{self._turn}@{self.gateway.peer.id}", "anonymous", 0)
        ticket = Ticket(f"{claim.name}/0", claim, Need("decode", "m", len(hashes) * BLOCK, 0, block_hashes=hashes))
        self._changes.ask(ticket)
        (granted,) = await self._exchange()
        return ticket, granted.placement

    async def release(self, ticket):
        self._changes.keep(ticket)
        await self._exchange()

    async def _exchange(self):
        self._turn += 1
        return await self.store.exchange(self.gateway.peer.id, self._turn, self._changes.take())


async def hits(store, workers, *, by_prefix=True):
    """The share of prompt blocks found cached, and the busiest worker's share of requests over an even one."""
    site = Site(store, workers)
    pools = {member.peer.id: BlockPool(4 * WORKER_BLOCKS // workers) for member in site.members}
    running, served, found, asked = deque(), Counter(), 0, 0
    for prompt, reply in turns(random.Random(1)):
        await site.beat()
        hashes = block_hashes(Job(token_ids=prompt + reply), BLOCK)
        known = hashes[: len(prompt) // BLOCK]
        ticket, placement = await site.place(known if by_prefix else [])
        pool = pools[placement.decode.peer.id]
        cached = pool.match(known)
        pool.hold(cached)
        fresh = zip(pool.allocate(len(hashes) - len(cached)), hashes[len(cached) :], strict=True)
        running.append((ticket, pool, cached + [pool.publish(*each, 0) for each in fresh]))
        served[pool] += 1
        found, asked = found + len(cached), asked + len(known)
        if len(running) == IN_FLIGHT:
            ticket, pool, blocks = running.popleft()
            pool.release(blocks)
            await site.release(ticket)
    return found / asked, max(served.values()) * workers / served.total()


async def timing(store, redis):
    site, seconds, in_redis = Site(store, decodes=500, prefills=500), [], 0
    for prompt, _ in turns(random.Random(2), count=1000):
        await site.beat()
        hashes = block_hashes(Job(token_ids=prompt), BLOCK)
        spent, began = redis.client.info("commandstats")["cmdstat_evalsha"]["usec"], time.perf_counter()
        await site.place(hashes)
        seconds.append(time.perf_counter() - began)
        in_redis += redis.client.info("commandstats")["cmdstat_evalsha"]["usec"] - spent
    print(
        f"One placement among 1,000 workers: {1000 * statistics.median(seconds):.2f} ms at the median as the gateway "
        f"sees it, {1000 * statistics.quantiles(seconds, n=100)[-1]:.2f} ms at the 99th percentile; "
        f"{in_redis / len(seconds) / 1000:.2f} ms inside Redis on average."
    )


async def main():
    with Redis() as redis:
        store, rows = Store(Settings(redis_url=redis.url)), []
        for name, workers, by_prefix in (
            ("one, with the joint memory", 1, True),
            ("four", 4, True),
            ("four, by load alone", 4, False),
        ):
            share, busiest = await hits(store, workers, by_prefix=by_prefix)
            rows.append((name, share, share / (rows[0][1] if rows else share), busiest))
            redis.client.flushall()
        table(("decode workers", "cache hits", "of one worker's", "busiest over even share"), *rows)
        await timing(store, redis)
        await store.close()


if __name__ == "__main__":
    uvloop.run(main())
