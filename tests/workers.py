"""Prefill and decode workers, called as their neighbours call them: as processes, or hosted to be run step by step."""

import asyncio
import contextlib
import json
import math
import sys
import time
from unittest import mock

import grpc

from cleave.checkpoint.source import open_checkpoint
from cleave.cluster.index import open_index
from cleave.cluster.service import new_member
from cleave.cluster.store import Store
from cleave.decode.service import DecodeService
from cleave.engine.loading import load_engine
from cleave.kv.exchange import open_exchange
from cleave.kv.sources.peer import Directory
from cleave.prefill.service import PrefillService
from cleave.rpc import options
from cleave.rpc.channels import Channels
from cleave.rpc.server import listen
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Peer
from cleave.v1.decode_pb2 import DecodeOrders
from cleave.v1.decode_pb2_grpc import DecodeStub
from tests.cluster.launch import CLEAVE, Process
from tests.engine.jobs import Results

SECRET = "the secret of these tests"


async def eventually(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if result := await result if asyncio.iscoroutine(result) else result:
            return result
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)


class Worker(Process):
    def __init__(self, role, model, redis, *flags, env=None):
        self.settings = Settings(redis_url=redis.url, cluster_secret=SECRET)
        shared = ["--model", model, "--redis-url", redis.url, "--cluster-secret", SECRET, "--threads", 1]
        super().__init__([*CLEAVE, role, *shared, "--grace-period", 5, *flags], env)

    async def member(self, condition=lambda member: True):
        """Its first heartbeat that meets the condition."""

        async def found():
            assert self.process.poll() is None, self.log
            return next((m for m in await store.members() if m.pid == self.process.pid and condition(m)), None)

        store = Store(self.settings)
        try:
            return await eventually(found, timeout=500)  # a first start compiles the kernels
        finally:
            await store.close()

    async def idle(self):
        return await self.member(lambda member: not member.load.requests and not member.load.blocks_held)


def load_folder(settings, role):
    return load_engine(settings, open_checkpoint(settings, weights=True), role)


class NoIndex(Directory):
    async def holders(self, hashes, blocks):
        return []


class Hosted:
    """A worker's own service and sockets in this process. Its engine takes only the steps that `allow` gives it.

    With a `redis_url` it is in the prefix index. Its steps are not timed, so it never finds computing quicker.
    """

    def __init__(self, role, model, *, load=load_folder, **flags):
        self.settings = Settings(**{"model": str(model), "cluster_secret": SECRET, "threads": 1} | flags)
        self.engine = load(self.settings, role)
        self.engine.rate = mock.Mock(at_most=lambda tokens: None, record=lambda tokens, seconds: None)
        self.member = new_member(role)
        self.member.fingerprint = self.engine.fingerprint
        self.member.model_key, self.peer = self.engine.checkpoint.key, self.member.peer
        self._steps = math.inf
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self):
        settings, engine, stack = self.settings, self.engine, self._stack
        stack.callback(engine.close)
        self.channels = Channels(settings)
        stack.push_async_callback(self.channels.close)
        server = grpc.aio.server(options=options.SERVER)
        self.index = NoIndex()
        if settings.redis_url:
            self.index = await stack.enter_async_context(open_index(settings, self.member, engine.kv))
        opening = open_exchange(settings, engine.kv, engine.fingerprint, self.channels, self.peer, self.index)
        self.exchange = await stack.enter_async_context(opening)
        self.receiver = self.exchange.receiver
        if self.member.role == "prefill":
            self.service = PrefillService(settings, self.member, engine, self.channels, self.exchange)
        else:
            self.service = DecodeService(settings, self.member, engine, self.exchange)
        self.service.add_to(server)
        stack.push_async_callback(self.service.fetcher.close)
        self._step, self.service.thread._step = self.service.thread._step, self._allowed_step
        engine.step = self._counted_step
        stack.enter_context(self.service.thread)
        self.peer.address = listen(server, settings)
        await server.start()
        stack.push_async_callback(server.stop, None)
        if settings.redis_url:
            store = Store(settings)
            stack.push_async_callback(store.close)
            await store.beat(self.member, lifetime=600)
            stack.push_async_callback(store.leave, self.peer.id)
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    @property
    def load(self):
        return self.service.load()

    def allow(self, steps=math.inf):
        self._steps = steps
        self.service.thread.wake()

    async def idle(self):
        await eventually(lambda: not self.load.requests and not self.load.blocks_held)

    def _allowed_step(self):
        if self._steps <= 0:  # fetches end all the same
            service = self.service
            service._fetches.collect(service._streams._fetched if self.member.role == "decode" else service._fetched)
        return self._steps > 0 and self._step()

    def _counted_step(self):
        result = type(self.engine).step(self.engine)
        self._steps -= result.busy
        return result


class Apart(Process):
    """A prefill worker in a process of its own, which needs no Redis."""

    def __init__(self, model, **flags):
        super().__init__([sys.executable, "-m", __name__, model, json.dumps(flags)])

    async def peer(self):
        found = await asyncio.to_thread(self.wait_for, r"Serving as (\S+) at (\S+)\n")
        return Peer(id=found[1], address=found[2])


async def _serve_apart(model, flags):
    async with Hosted("prefill", model, **json.loads(flags)) as hosted:
        print(f"Serving as {hosted.peer.id} at {hosted.peer.address}", flush=True)
        await asyncio.Event().wait()


@contextlib.asynccontextmanager
async def link_to(member, *, patient=False):
    """A `patient` link sends no pings, so it outlasts a freeze."""
    channels = Channels(Settings(cluster_secret=SECRET))
    with mock.patch.object(options, "CHANNEL", (("grpc.http2.bdp_probe", 0),) if patient else options.CHANNEL):
        link = Link(DecodeStub(channels.get(member.peer)).Link(), member.model_key)
    try:
        yield link
    finally:
        link.call.cancel()
        await channels.close()


class Link:
    def __init__(self, call, model_key):
        self.call = call
        self.results = Results()
        self.steps = []
        self._model_key = model_key

    async def start(self, *starts):
        for start in starts:
            start.job.model_key = start.job.model_key or self._model_key
        await self.call.write(DecodeOrders(starts=starts))

    async def cancel(self, *streams):
        await self.call.write(DecodeOrders(cancels=streams))

    async def read_until(self, condition):
        async with asyncio.timeout(120):
            while not condition():
                self.steps.append(await self.call.read())
                self.results.take(self.steps[-1].outputs)

    async def generate(self, *starts):
        """The results of all their choices, in order."""
        await self.start(*starts)
        streams = [choice.stream for start in starts for choice in start.choices]
        await self.read_until(lambda: all(self.results[stream].ended for stream in streams))
        return [self.results.pop(stream) for stream in streams]


if __name__ == "__main__":
    asyncio.run(_serve_apart(*sys.argv[1:]))
