"""The two ends of KV transfers, with no model behind them: a sender in a process of its own, and a receiver here."""

import asyncio
import contextlib
import multiprocessing
import time

import numpy as np
import uvloop

from cleave.kv.host import HostMemory
from cleave.kv.manager import PinnedBlocks
from cleave.kv.sender import open_sender
from cleave.kv.transports.base import TransferError
from cleave.v1.cluster_pb2 import Peer

FINGERPRINT = "print"


def random_pool(layout, blocks):
    """What a `FarSender` holds."""
    return np.frombuffer(np.random.default_rng(0).bytes(blocks * layout.block_bytes), np.uint8).reshape(blocks, -1)


def pinned(blocks):
    return PinnedBlocks(None, list(blocks), 0, None)


class FarSender:
    """`enter` runs first in its process. Its pool is cut into so many `shards`."""

    def __init__(self, settings, layout, blocks, *, shards=1, enter=None):
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self.process = context.Process(target=_run, args=(other_end, settings, layout, blocks, shards, enter))
        self.process.start()
        other_end.close()
        self.peer = Peer(id="far", address=f"{settings.bind_host}:0")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()

    async def lease(self, blocks):
        """Begins a transfer. `verdict` ends it."""
        self._pipe.send(list(blocks))
        return await asyncio.to_thread(self._pipe.recv)

    async def verdict(self):
        """The CPU-seconds that the transfer took there, or why it failed."""
        return await asyncio.to_thread(self._pipe.recv)

    async def send(self, receiver, theirs, blocks):
        await receiver.receive(self.peer, await self.lease(theirs), FINGERPRINT, pinned(blocks))
        return await self.verdict()


def _run(pipe, settings, layout, blocks, shards, enter):
    if enter:
        enter()
    heads = layout.kv_heads // shards
    own = type(layout).uniform(layout.layers, heads, layout.head_size, layout.block_size)
    memory, *others = [HostMemory(own, blocks, first_head=rank * heads, shared=True) for rank in range(shards)]
    for other in others:
        memory.join(other.place)
    memory.write(range(blocks), random_pool(layout, blocks))
    with contextlib.suppress(EOFError):
        uvloop.run(_serve(pipe, settings, memory))


async def _serve(pipe, settings, memory):
    async with open_sender(settings, memory, FINGERPRINT) as sender:
        while blocks := await asyncio.to_thread(pipe.recv):
            with sender.transfer(0) as transfer:
                began = time.process_time()
                pipe.send(transfer.lease)
                try:
                    await transfer.send(blocks)
                    await transfer.finish()
                    pipe.send(time.process_time() - began)
                except TransferError as error:
                    pipe.send(error)
