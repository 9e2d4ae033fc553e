"""What placement and the prefix index cost a real Redis, among 512 workers whose caches are full.

The workers are their index writers alone. Each holds 40 prompts of 720 blocks, behind a system prompt that all share.
"""

import random
import statistics
import time
from collections import defaultdict
from contextlib import contextmanager

import uvloop

from cleave.cluster.changes import Changes
from cleave.cluster.service import new_member
from cleave.cluster.store import Store
from cleave.cluster.ticket import Claim, Need, Ticket
from cleave.kv.index import IndexWriter, probes
from cleave.settings import Settings
from tests.bench.measure import table
from tests.cluster.launch import Redis

WORKERS, PROMPTS, BLOCKS, SHARED, TURN_BLOCKS = 512, 40, 720, 32, 40
CHANCE = random.Random(1)
SYSTEM = [CHANCE.randbytes(16) for _ in range(SHARED)]


def prompt(seed, blocks=BLOCKS):
    return SYSTEM + [seed + place.to_bytes(2) for place in range(SHARED, blocks)]


async def main():
    with Redis() as redis:
        store, gateway, changes = Store(Settings(redis_url=redis.url)), new_member("gateway"), Changes("")
        _, *workers = members = [
            new_member(role) for role in ["postprocessor"] + ["prefill", "decode"] * (WORKERS // 2)
        ]
        for member in (*members, gateway):
            member.model_key, member.fingerprint, member.max_model_len, member.peer.address = "m", "f", 1 << 20, "h:1"
            member.slots = 64 * (member in workers)
            await store.beat(member, lifetime=3600)
        writers, seeds, seconds = {worker.peer.id: IndexWriter() for worker in workers}, [], defaultdict(list)

        def cache(worker, hashes, evicted=()):
            for place, block_hash in enumerate(hashes):
                writers[worker.peer.id].cached(block_hash, place)
            writers[worker.peer.id].used(hashes)
            for block_hash in evicted:
                writers[worker.peer.id].evicted(block_hash)

        async def publish(worker):
            assert await store.update_index(worker, writers[worker.peer.id].take())

        @contextmanager
        def timed(name):
            spent, began = redis.client.info("commandstats")["cmdstat_evalsha"]["usec"], time.perf_counter()
            yield
            took = time.perf_counter() - began
            seconds[name].append(((redis.client.info("commandstats")["cmdstat_evalsha"]["usec"] - spent) / 1e6, took))

        empty = redis.client.info("memory")["used_memory"]
        for worker in workers:
            for _ in range(PROMPTS):
                seeds.append((worker, seed := CHANCE.randbytes(4)))
                cache(worker, prompt(seed))
            await publish(worker)
        print(f"The index takes {(redis.client.info('memory')['used_memory'] - empty) / 1e6:.0f} MB.")

        for turn, (holder, seed) in enumerate(CHANCE.sample(seeds, 1000), 1):
            hashes, claim = prompt(seed, BLOCKS + TURN_BLOCKS), Claim(f"{turn}@{gateway.peer.id}", "anonymous", 0)
            with timed("a placement"):
                changes.ask(
                    Ticket(f"{claim.name}/0", claim, Need("decode", "m", 16 * len(hashes), 0, block_hashes=hashes))
                )
                await store.exchange(gateway.peer.id, turn, changes.take())
            asker = CHANCE.choice([worker for worker in CHANCE.sample(workers, 2) if worker is not holder])
            with timed("a search for holders"):
                found = await store.find_holders(asker, probes(hashes))
            assert found[0] == (holder.peer, BLOCKS)
            cache(holder, prompt(CHANCE.randbytes(4)), evicted=hashes[SHARED:])
            with timed("an update: one prompt in, one out"):
                await publish(holder)
            with timed("an update without news"):
                await publish(holder)
        rows = [
            (name, *(1000 * statistics.median(each) for each in zip(*pairs, strict=True)))
            for name, pairs in seconds.items()
        ]
        table(("median ms", "inside Redis", "as the caller sees it"), *rows)
        await store.close()


if __name__ == "__main__":
    uvloop.run(main())
