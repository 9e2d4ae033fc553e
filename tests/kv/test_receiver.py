"""What a receiver keeps open, where any worker may be a sender."""

import asyncio
import contextlib
import threading

import psutil

from cleave.kv import receiver as receiver_module
from cleave.kv.host import HostMemory
from cleave.kv.receiver import KVReceiver
from cleave.kv.sender import open_sender
from cleave.ops.base import KVLayout
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Peer
from tests.kv.ends import FINGERPRINT, pinned
from tests.workers import eventually

LAYOUT = KVLayout.uniform(1, 1, 16, 16)


async def test_only_the_last_senders_keep_a_thread_and_sockets(monkeypatch):
    monkeypatch.setattr(receiver_module, "_KEPT_ROUTES", 2)
    async with contextlib.AsyncExitStack() as stack:
        memory, senders = HostMemory(LAYOUT, 6, shared=False), []
        for mark in range(6):
            (theirs := HostMemory(LAYOUT, 1, shared=True)).own[:] = mark + 1
            senders.append(await stack.enter_async_context(open_sender(Settings(), theirs, FINGERPRINT)))
        receiver = KVReceiver(Settings(), memory)
        stack.push_async_callback(receiver.close)

        async def take(mark):
            memory.own[mark] = 0
            with senders[mark].transfer(0) as transfer:
                peer = Peer(id=str(mark), address="127.0.0.1:0")
                receiving = receiver.receive(peer, transfer.lease, FINGERPRINT, pinned([mark]))
                await asyncio.gather(receiving, transfer.send([0]))
                await transfer.finish()
            assert (memory.own[mark] == mark + 1).all()

        def held():
            return threading.active_count(), psutil.Process().num_fds()

        await take(0)
        await take(1)
        threads, descriptors = held()
        await asyncio.gather(*map(take, range(1, 6)))  # more than are kept
        await take(0)
        await take(1)
        await eventually(lambda: held()[0] <= threads and held()[1] <= descriptors, timeout=20)
