"""Gives this worker's cached blocks to the others. It runs on the event loop, and never waits for the engine."""

import asyncio
import time

import grpc

from cleave.errors import PeerLost, PeerUnavailable
from cleave.kv.manager import KVCacheManager
from cleave.kv.sender import KVSender
from cleave.kv.transports.base import TransferError
from cleave.rpc.status import reporting
from cleave.v1.blocks_pb2 import BlocksReply, BlocksRequest
from cleave.v1.blocks_pb2_grpc import BlocksServicer


class BlockLender(BlocksServicer):
    def __init__(self, kv: KVCacheManager, sender: KVSender, fingerprint: str) -> None:
        self._kv, self._sender, self._fingerprint = kv, sender, fingerprint
        self._calls = 0
        self._last_call = 0.0  # when it ended

    async def Read(  # type: ignore[override]  # the stubs do not know of context.write
        self, request: BlocksRequest, context: "grpc.aio.ServicerContext[BlocksRequest, BlocksReply]"
    ) -> None:
        async with reporting(context):
            if request.fingerprint != self._fingerprint:
                raise PeerUnavailable(
                    f"This worker has the fingerprint {self._fingerprint}, not {request.fingerprint}."
                )
            if not (borrowed := self._kv.borrow(request.hashes)).blocks:
                await context.write(BlocksReply())
                return
            self._calls += 1
            try:
                with self._sender.transfer(0) as transfer:
                    await context.write(BlocksReply(blocks=len(borrowed.blocks), lease=transfer.lease))
                    await transfer.send(borrowed.blocks)
                    await transfer.finish()
                await context.write(BlocksReply(blocks=borrowed.give()))
            except TransferError as error:
                raise PeerLost(f"The KV transfer failed: {error}.") from None
            finally:
                self._calls, self._last_call = self._calls - 1, time.monotonic()

    async def wait_unused(self, seconds: float) -> None:
        """Until nobody has read for so long."""
        self._last_call = time.monotonic()
        while self._calls or time.monotonic() < self._last_call + seconds:
            await asyncio.sleep(seconds / 10)
