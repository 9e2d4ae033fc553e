"""Real prefill and decode processes, called as their neighbours call them."""

import asyncio
import contextlib
import time

from cleave.rpc.channels import Channels
from cleave.scheduler.store import Store
from cleave.settings import Settings
from cleave.v1.decode_pb2 import DecodeOrders
from cleave.v1.decode_pb2_grpc import DecodeStub
from tests.cluster.launch import CLEAVE, Process
from tests.engine.jobs import Results

SECRET = "the secret of these tests"


async def eventually(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := await condition()):
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)
    return result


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
            return await eventually(found)
        finally:
            await store.close()

    async def idle(self):
        return await self.member(lambda member: not member.load.requests and not member.load.blocks_held)

    @contextlib.asynccontextmanager
    async def channel(self):
        channels = Channels(self.settings)
        try:
            yield channels.get((await self.member()).peer)
        finally:
            await channels.close()

    @contextlib.asynccontextmanager
    async def link(self):
        async with self.channel() as channel:
            link = Link(DecodeStub(channel).Link(), (await self.member()).model_key)
            try:
                yield link
            finally:
                link.call.cancel()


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
