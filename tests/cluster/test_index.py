"""The prefix index and placement by it, against a real Redis. The workers are their caches alone."""

import asyncio
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from cleave.cluster.index import PrefixIndex
from cleave.kv import index
from cleave.kv.hashes import block_hashes
from cleave.kv.manager import BlockOwner, KVCacheManager
from cleave.v1.job_pb2 import Job
from tests.cluster.site import TEXT


def text(blocks, topic):
    return [topic] * (16 * blocks)


def hashes(tokens):
    return block_hashes(Job(token_ids=tokens), 16)


class Cache:
    def __init__(self, site, member, blocks):
        memory = SimpleNamespace(blocks=blocks, layout=SimpleNamespace(block_size=16))
        self.member, self.id, self.kv = member, member.peer.id, KVCacheManager(memory, prefix_caching=True)
        self.index = PrefixIndex(site.store, member, self.kv)

    async def run(self, prompt, reply=()):
        owner = BlockOwner(Job(token_ids=prompt), [*prompt, *reply])
        self.kv.reserve(owner, self.kv.find_prefix(owner, len(prompt), None), len(owner.token_ids))
        self.kv.commit(owner, len(owner.token_ids))
        self.kv.free(owner)
        await self.index.publish()

    async def finds(self, tokens, first=0):
        found = await self.index.holders(hashes(tokens), range(first, len(tokens) // 16))
        return [(holder.peer.id, holder.depth) for holder in found]


async def caches(site, role, count, blocks=1000, **facts):
    return [Cache(site, await site.join(role, 64, **facts), blocks) for _ in range(count)]


async def place(site, gateway, tokens, **fields):
    request = site.request(gateway, replace(TEXT, tokens=len(tokens), block_hashes=hashes(tokens), **fields))
    return request, await request.placed()


async def test_it_knows_where_prompts_and_replies_end_and_follows_evictions(site):
    (prefill,), (decode, asker) = await caches(site, "prefill", 1), await caches(site, "decode", 2, blocks=100)
    prompt, reply = text(37, 1), text(6, 2)
    await prefill.run(prompt)
    await decode.run(prompt, reply)
    assert await asker.finds(prompt + reply + text(9, 3)) == [(decode.id, 43), (prefill.id, 37)]
    assert await asker.finds(prompt + reply, first=37) == [(decode.id, 43)]
    assert await asker.finds(text(36, 1) + reply) == [(decode.id, 32), (prefill.id, 32)]
    await decode.run(text(80, 4))
    assert await asker.finds(prompt + reply) == [(prefill.id, 37), (decode.id, 16)]


async def test_only_workers_of_one_model_and_fingerprint_are_named(site):
    for facts in ({"model": "other"}, {"fingerprint": "g"}, {"secret_tag": "other"}, {"fingerprint": "f+sampling"}):
        (holder,) = await caches(site, "decode", 1, **facts)
        await holder.run(text(8, 1))
    (asker,) = await caches(site, "prefill", 1)
    assert await asker.finds(text(8, 1)) == [(holder.id, 8)]


async def test_the_living_sweep_up_after_the_dead(site, redis):
    dead, living = await caches(site, "decode", 2)
    for topic in range(600):
        await dead.run(text(1, topic))
    site.members.remove(dead.member)
    await site.store.beat(dead.member, lifetime=0)
    assert await living.finds(text(1, 0)) == []
    async with asyncio.timeout(30):
        while redis.client.keys(f"*{dead.id}*"):
            await living.index.publish()
    assert not redis.client.keys(redis.key("index:*"))


@pytest.mark.parametrize("loss", ["flush", "an update"])
async def test_it_fills_again_after_a_loss(site, redis, loss):
    holder, asker = await caches(site, "decode", 2, blocks=40)
    await holder.run(text(40, 1))
    if loss == "flush":
        redis.client.flushall()
    else:
        holder.index.writer.take()
    await holder.run(text(40, 2))
    for cache in (holder, asker):
        await site.store.beat(cache.member)
    await holder.index.publish()
    assert (await asker.finds(text(40, 1)), await asker.finds(text(40, 2))) == ([], [(holder.id, 40)])


async def test_a_workers_entries_and_a_long_prompts_probes_are_bounded(site, redis, monkeypatch):
    holder, asker = await caches(site, "decode", 2, blocks=70_000)
    await holder.run(long := text(60_000, 1))
    assert len(index.probes(hashes(long))) < 400 * 18
    assert await asker.finds(long + text(5, 2)) == [(holder.id, 60_000)]
    monkeypatch.setattr(index, "MAX_ENTRIES", 10)
    await asker.run(text(1000, 3))
    assert redis.client.scard(redis.key(f"indexed:{asker.id}")) == 10


async def test_a_chat_returns_to_both_of_its_workers_until_they_are_much_busier(site):
    await site.join("postprocessor")
    (*_, decode), (*_, prefill) = await caches(site, "decode", 3), await caches(site, "prefill", 3)
    await prefill.run(text(40, 1))
    await decode.run(text(40, 1), text(10, 2))
    gateway = await site.gateway()
    placements = [(await place(site, gateway, text(40, 1) + text(10, 2) + text(2, 3)))[1] for _ in range(5)]
    assert [placement.decode.peer.id == decode.id for placement in placements] == [True] * 4 + [False]
    assert placements[0].prefill.peer.id == prefill.id


async def test_a_cached_prefix_draws_no_job_to_another_fingerprint(site):
    await site.join("postprocessor")
    (old,), (new,) = await caches(site, "decode", 1), await caches(site, "decode", 1, fingerprint="new")
    await old.run(text(40, 1))
    assert (await place(site, await site.gateway(), text(40, 1), fingerprint="new"))[1].decode.peer.id == new.id


async def test_a_system_prompt_that_all_share_makes_no_hot_spot(site):
    await site.join("postprocessor")
    workers = {cache.id: cache for role in ("decode", "prefill") for cache in await caches(site, role, 12)}
    for cache in [*workers.values()][:3] + [*workers.values()][-3:]:
        await cache.run(text(50, 1))
    gateway, served = await site.gateway(), Counter()
    for topic in range(2, 122):
        request, placement = await place(site, gateway, prompt := text(50, 1) + text(2, topic))
        for member in (placement.decode, placement.prefill):
            await workers[member.peer.id].run(prompt)
            served[member.peer.id] += 1
        request.end()
    assert len(served) == 24 and max(served.values()) <= 20
