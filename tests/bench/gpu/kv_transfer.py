"""What a KV transfer adds to a prefill: a prefill worker's service in one process, and a `KVReceiver` in another."""

import asyncio
import multiprocessing
import statistics
import time
from dataclasses import dataclass
from functools import partial
from itertools import count

import uvloop

from cleave.engine.prompt import PromptSequence
from cleave.kv.allocation import allocate_memory
from cleave.kv.manager import PinnedBlocks
from cleave.kv.receiver import KVReceiver
from cleave.kv.sources.base import MissingKV
from cleave.kv.sources.prefill import PrefillSource
from cleave.rpc.channels import Channels
from cleave.settings import Settings
from tests.engine.jobs import make_job, tokens
from tests.workers import SECRET, Hosted

_seeds = count()


@dataclass(frozen=True)
class TransferTimes:
    """Medians, in seconds."""

    prefill: float  # the prompt alone in its engine, with no call and no copy
    fetch: float  # from asking for it to having its last block
    tail: float  # the part of `fetch` that the worker did not spend on the prompt
    first: float  # a first `fetch`, which connects and opens the pool
    size: int  # bytes of KV

    @property
    def share(self):
        return self.fetch / self.prefill - 1


def measure(device, name, length=4096, rounds=9):
    """A `TransferTimes` for "ipc" and one for "frames", both under the cluster's encryption. Takes about 25 GiB."""
    flags = {"device": "gpu", "max_model_len": length + 1, "kv_cache_memory_bytes": 4 << 30}
    return compare(device, partial(_random_engine, name), name, flags, length, {"ipc": rounds, "frames": 3})


def compare(device, load, model, flags, length, rounds):
    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    worker = context.Process(target=_run_worker, args=(other_end, load, model, flags), daemon=True)
    worker.start()
    other_end.close()
    try:
        ends = _Ends(pipe, device, length)
        return {transport: uvloop.run(ends.time(transport, some)) for transport, some in rounds.items()}
    finally:
        worker.kill()
        worker.join()


def _random_engine(name, settings, role):
    from tests.bench.gpu.shapes import random_engine

    return random_engine(name, settings, role)


class _Ends:
    def __init__(self, pipe, device, length):
        self._pipe, self._length = pipe, length
        self._peer, self._key, self._fingerprint, layout = pipe.recv()
        blocks = -(-length // layout.block_size)
        self._memory = allocate_memory(layout, 2 * blocks, device, shared=False)
        self._blocks = list(range(2 * blocks - 1, 0, -2))  # scattered, as in a pool that has been used

    async def time(self, transport, rounds):
        settings = Settings(cluster_secret=SECRET, kv_transport="frames" if transport == "frames" else "auto")
        channels = Channels(settings)
        receiver = KVReceiver(settings, self._memory)
        source = PrefillSource(settings, channels, receiver, self._fingerprint)
        try:
            await self._alone()  # compiles the kernels for a long step
            first, _ = await self._fetch(source)
            times = [(await self._alone(), *await self._fetch(source)) for _ in range(rounds)]
            (route,) = receiver._routes.values()
            if ((await route.opened)[0].name == "frames") != (transport == "frames"):
                raise RuntimeError("The worker's pool was out of reach, so the blocks came as frames.")
        finally:
            await receiver.close()
            await channels.close()
        size = len(self._blocks) * self._memory.block_bytes
        return TransferTimes(*map(statistics.median, zip(*times, strict=True)), first, size)

    def _job(self):
        return make_job(tokens(self._length + 1, next(_seeds)), model_key=self._key)

    async def _alone(self):
        self._pipe.send(self._job())
        return await asyncio.to_thread(self._pipe.recv)

    async def _fetch(self, source):
        job = self._job()
        missing = MissingKV(job, list(job.token_ids), [], 0, range(0), prefill=self._peer)
        began = time.perf_counter()
        _, prefilled = await source.fetch(missing, PinnedBlocks(None, self._blocks, 0, self._memory.mark()))
        took = time.perf_counter() - began
        assert prefilled.computed_tokens == self._length
        return took, took - prefilled.timing.queue - prefilled.timing.prefill


def _run_worker(*given):
    uvloop.run(_serve(*given))


async def _serve(pipe, load, model, flags):
    async with Hosted("prefill", model, load=load, **flags) as hosted:
        engine = hosted.engine
        pipe.send((hosted.peer, hosted.member.model_key, engine.fingerprint, engine.memory.layout))
        while job := await asyncio.to_thread(pipe.recv):
            hosted.service.thread.post(partial(_compute_alone, engine, job, pipe))


def _compute_alone(engine, job, pipe):
    began = time.perf_counter()
    engine.add(prompt := PromptSequence(job, list(job.token_ids), scored=False))
    while prompt.remaining:
        engine.admit()
        engine.step()
    took = time.perf_counter() - began
    engine.remove(prompt)
    pipe.send(took)


if __name__ == "__main__":
    from cleave.resources.backend import open_device
    from tests.bench.gpu.shapes import LLAMA

    for transport, result in measure(open_device(Settings(device="gpu")), LLAMA).items():
        print(f"{transport}: {result.share:+.1%} {result}")
