"""A cluster in which no model runs: time is virtual, and steps and copies take what `Speeds` says.

The rest is the product's: admission and placement in a real Redis, the prefix index, the choice of holders, and each
worker's KV cache manager.
"""

import asyncio
import selectors
from collections import Counter, deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import patch

from cleave.cluster.changes import Changes
from cleave.cluster.index import PrefixIndex
from cleave.cluster.service import BEAT_INTERVAL, new_member
from cleave.cluster.store import Store
from cleave.cluster.ticket import Claim, Need, Ticket
from cleave.kv.hashes import HashChain
from cleave.kv.host import HostMemory
from cleave.kv.manager import BlockOwner, KVCacheManager
from cleave.kv.sources.base import MissingKV, PrefixHolder
from cleave.kv.sources.peer import PeerSource
from cleave.ops.base import KVLayout
from cleave.settings import Settings
from cleave.v1.job_pb2 import Job

_FOR_EVER = 1e6  # seconds
_STEPS_AT_ONCE = 16  # while a worker has no prompt to compute


@dataclass(frozen=True)
class Speeds:
    """Assumed, for a model of 8 billion parameters with 128 KiB of KV a token, on a GPU of 80 GB."""

    pool_tokens: int = 56 * 8192  # 56 GiB
    block_size: int = 16
    chunk_tokens: int = 2048
    step: float = 7e-3  # seconds, to read the weights
    prompt_token: float = 32e-6
    attended_pair: float = 1e-9  # of a prompt's token and an earlier one
    read_token: float = 50e-9  # of each stream's KV, in each step
    copied_token: float = 13e-6  # 10 GB/s, one copy at a time into each worker


class VirtualTime(asyncio.SelectorEventLoop):
    """Where it would wait, it moves its clock on."""

    def __init__(self):
        self.now, loop = 0.0, self

        class Skipping(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "nothing will ever happen"
                loop.now += timeout
                return []

        super().__init__(Skipping())

    def time(self):
        return self.now


class _Instant:
    """A blocking Redis client with an asynchronous one's names, so that its calls take no virtual time."""

    def __init__(self, client):
        self._client = client

    def __getattr__(self, name):
        async def call(*arguments):
            return getattr(self._client, name)(*arguments)

        return call


def _now():
    return asyncio.get_running_loop().time()


@dataclass
class Outcome:
    computed: int = 0  # prompt tokens that some worker ran
    ttft: float = 0.0
    gaps: Counter = field(default_factory=Counter)  # seconds between two tokens, and how often


class _Peers(PeerSource):
    def __init__(self, worker):
        super().__init__(worker.cluster.settings, None, None, "f", worker.index)
        self._worker = worker

    async def _read(self, peer, hashes, pinned):
        return await self._worker.copy_from(self._worker.cluster.workers[peer.id], hashes)


class Worker:
    def __init__(self, cluster, role):
        self.cluster, self.speeds, self.size = cluster, cluster.speeds, cluster.settings.block_size
        self.member = cluster.member(role, cluster.settings.max_num_seqs)
        memory = HostMemory(KVLayout.uniform(1, 1, 1, self.size), self.speeds.pool_tokens // self.size, shared=False)
        self.kv = KVCacheManager(memory, prefix_caching=True)
        self.tokens = self.copied = 0
        self._news, self._work, self._link, self._door = (
            asyncio.Event(),
            asyncio.Event(),
            asyncio.Lock(),
            asyncio.Lock(),
        )
        self.index = PrefixIndex(cluster.store, self.member, self.kv, self._news.set)
        self._peers = _Peers(self)
        self._prompts, self._streams, self._admitting = deque(), [], []
        self.tasks = [asyncio.create_task(each) for each in (self._keep_stepping(), self._keep_publishing())]

    @property
    def queued_tokens(self):
        return sum(len(each.token_ids) - each.computed for each in (*self._admitting, *(o for o, _ in self._prompts)))

    async def copy_from(self, other, hashes):
        borrowed = other.kv.borrow(hashes)
        await self._copy(len(borrowed.blocks))
        return borrowed.give()

    async def decode(self, job, chain, new_tokens, prefill, outcome):
        owner = await self._admit(job, chain, len(job.token_ids) + new_tokens)
        await self._fetch(owner, prefill and prefill.member.peer)
        if prefill and len(job.token_ids) - 1 - owner.computed > self.cluster.settings.local_prefill_tokens:
            first = owner.computed // self.size
            pinned = self.kv.pin(owner, self.kv.blocks_for(len(job.token_ids)) - first)
            self.kv.kept_elsewhere(owner, await prefill.prefill(job, chain, self, first, outcome))
            self.kv.unpin(pinned, len(pinned.blocks))
            owner.work = outcome.computed
        else:
            await self._compute(owner, outcome)
        outcome.ttft += _now()
        self._streams.append([owner, new_tokens - 1, _now(), outcome, done := asyncio.Event()])
        self._work.set()
        await done.wait()
        self.kv.free(owner)

    async def prefill(self, job, chain, decode, first, outcome):
        lifetime = decode.kv.lifetime
        owner = await self._admit(job, chain, len(job.token_ids))
        await self._fetch(owner, holder=PrefixHolder(decode.member.peer, first))
        ready = max(first, owner.computed // self.size)  # these go at once, and the rest behind their chunks
        await asyncio.gather(decode._copy(ready - first), self._compute(owner, outcome))
        rest = self.kv.blocks_for(len(job.token_ids)) - ready
        await decode._copy(rest, hidden=max(0, rest - self.speeds.chunk_tokens // self.size))
        kept = self.kv.choose_keeper(owner, first, lifetime)
        self.kv.free(owner)
        return kept

    async def _copy(self, blocks, hidden=0):
        self.copied += blocks * self.size
        async with self._link:
            await asyncio.sleep((blocks - hidden) * self.size * self.speeds.copied_token)

    async def _admit(self, job, chain, tokens):
        owner = BlockOwner(job, list(job.token_ids))
        owner.chain = chain
        self._admitting.append(owner)
        async with self._door:
            while self.kv.shortfall(prefix := self.kv.find_prefix(owner, len(job.token_ids) - 1, None), tokens) > 0:
                await asyncio.sleep(0.1)
        self._admitting.remove(owner)
        self.kv.reserve(owner, prefix, tokens)
        return owner

    async def _fetch(self, owner, prefill=None, holder=None):
        if blocks := range(owner.computed // self.size, (len(owner.token_ids) - 1) // self.size):
            facts = owner.job, owner.token_ids, self.kv.hashes(owner), owner.computed, blocks
            pinned = self.kv.pin(owner, len(blocks))
            fetched = await self._peers.fetch(MissingKV(*facts, prefill=prefill, holder=holder), pinned)
            self.kv.unpin(pinned, fetched.blocks)

    async def _compute(self, owner, outcome):
        self._prompts.append((owner, (outcome, done := asyncio.Event())))
        self._work.set()
        await done.wait()

    async def _keep_stepping(self):
        while True:
            if not self._prompts and not self._streams:
                self._work.clear()
                await self._work.wait()
            await self._step(list(self._streams))

    async def _step(self, streams):
        speeds, steps, chunk = self.speeds, 1, 0
        seconds = speeds.step + speeds.read_token * sum(len(stream[0].token_ids) for stream in streams)
        if self._prompts:  # in turns
            owner, (outcome, done) = self._prompts[0]
            self.kv.catch_up(owner, len(owner.token_ids) - 1, owner.computed)
            chunk = min(speeds.chunk_tokens, len(owner.token_ids) - owner.computed)
            seconds += chunk * (speeds.prompt_token + speeds.attended_pair * (owner.computed + chunk / 2))
        else:
            steps = min(_STEPS_AT_ONCE, *(stream[1] for stream in streams))
        await asyncio.sleep(steps * seconds)
        self.tokens += chunk + steps * len(streams)
        if chunk:
            self.kv.commit(owner, owner.computed + chunk)
            outcome.computed = owner.work = outcome.computed + chunk
            if owner.computed < len(owner.token_ids):
                self._prompts.rotate(-1)
            else:
                self._prompts.popleft()
                done.set()
        for stream in streams:
            _, left, last, outcome, done = stream
            if steps:
                outcome.gaps[_now() - last - (steps - 1) * seconds] += 1
                outcome.gaps[seconds] += steps - 1
            stream[1:3] = left - steps, _now()
            if left <= steps:
                self._streams.remove(stream)
                done.set()

    async def _keep_publishing(self):
        while True:
            await self._news.wait()
            await asyncio.sleep(0.1)
            self._news.clear()
            await self.index.publish()


class Cluster:
    def __init__(self, redis, speeds, prefills, decodes):
        self.settings, self.speeds = Settings(max_queued_requests=10**6, block_size=speeds.block_size), speeds
        self.store = Store(self.settings, _Instant(redis))
        workers = [Worker(self, role) for role in ["prefill"] * prefills + ["decode"] * decodes]
        self.workers = {worker.member.peer.id: worker for worker in workers}
        self._gateway, self._changes, self._turn, self._waiting = new_member("gateway"), Changes(""), 0, {}
        self._clock = patch("cleave.kv.eviction.time", SimpleNamespace(monotonic=asyncio.get_running_loop().time))

    def member(self, role, slots):
        made = new_member(role)
        made.model_key, made.fingerprint, made.max_model_len, made.slots = "m", "f", 1 << 20, slots
        return made

    async def __aenter__(self):
        for member in self._gateway, self.member("postprocessor", 0), *(each.member for each in self.workers.values()):
            await self.store.beat(member, _FOR_EVER)
        self._clock.start()
        self._beating = asyncio.create_task(self._keep_beating())
        return self

    async def __aexit__(self, *_):
        self._clock.stop()
        for task in self._beating, *(task for worker in self.workers.values() for task in worker.tasks):
            assert not task.done(), task.exception()
            task.cancel()

    async def request(self, token_ids, new_tokens):
        outcome, job = Outcome(ttft=-_now()), Job(token_ids=token_ids)
        (chain := HashChain(job, self.settings.block_size)).extend(token_ids)
        claim = Claim(f"{self._turn:09d}@{self._gateway.peer.id}", "anonymous", 0)
        ticket = Ticket(f"{claim.name}/0", claim, Need("decode", "m", len(token_ids), 0, block_hashes=chain.hashes))
        granted = self._waiting[ticket.name] = asyncio.Future()
        self._changes.ask(ticket)
        await self._exchange()
        placement = await granted
        prefill = placement.prefill and self.workers[placement.prefill.peer.id]
        if prefill:
            prefill.member.load.queued_tokens = -1  # Redis has an estimate, which the next heartbeat replaces
        await self.workers[placement.decode.peer.id].decode(job, chain, new_tokens, prefill, outcome)
        self._changes.keep(ticket)
        await self._exchange()
        return outcome

    async def _exchange(self):
        self._turn += 1
        for event in await self.store.exchange(self._gateway.peer.id, self._turn, self._changes.take()):
            assert event.kind == "granted", event
            self._waiting.pop(event.ticket).set_result(event.placement)

    async def _keep_beating(self):
        """Only those heartbeats that change something."""
        prefills = [worker for worker in self.workers.values() if worker.member.role == "prefill"]
        while True:
            await asyncio.sleep(BEAT_INTERVAL)
            for worker in prefills:
                if (queued := worker.queued_tokens) != worker.member.load.queued_tokens:
                    worker.member.load.queued_tokens = queued
                    await self.store.beat(worker.member, _FOR_EVER)
