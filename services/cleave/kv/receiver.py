"""The receiving end of KV hand-offs: one Prefill call for each, and its handles over ZMQ."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle

import grpc
import zmq

from cleave.errors import PeerLost
from cleave.kv.handles import Delivery, TransferError
from cleave.kv.memory import KVMemory
from cleave.kv.routes import Routes
from cleave.ops.device import Event
from cleave.rpc.channels import Channels
from cleave.rpc.status import from_rpc
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Peer
from cleave.v1.prefill_pb2 import Lease, Prefilled, PrefillReply, PrefillRequest
from cleave.v1.prefill_pb2_grpc import PrefillStub

_LANE_BYTES = 4 << 20  # of frames, that make one more connection worth its while


class Receiver:
    """Nothing writes to a fetch's blocks once `fetch` has ended in any way."""

    def __init__(self, settings: Settings, channels: Channels, memory: KVMemory) -> None:
        self.blocks_received = 0
        self._channels = channels
        self._memory = memory
        self._routes = Routes(settings, memory)

    async def close(self) -> None:
        await self._routes.close()

    async def fetch(self, peer: Peer, request: PrefillRequest, blocks: Sequence[int]) -> Prefilled:
        """Fills `blocks` with the sequence's KV from `request.first_block` on. After an error they hold garbage."""
        vacated = self._memory.mark()  # a step of the blocks' last owner may still be queued
        call = PrefillStub(self._channels.get(peer)).Prefill(request)
        try:
            lease = (await _reply(call, "lease")).lease
            # The sender ends the call when the transfer stalls, and keepalive ends it when the sender does.
            verdict = asyncio.create_task(_reply(call, "prefilled"))
            copying = asyncio.create_task(self._copy(peer, lease, request, blocks, vacated))
            try:
                await asyncio.wait([verdict, copying], return_when=asyncio.FIRST_COMPLETED)
                if copying.done():
                    copying.result()
                prefilled = (await verdict).prefilled
                if not copying.done():
                    raise TransferError("the call ended before its blocks came")
            finally:
                verdict.cancel()
                copying.cancel()
                await asyncio.gather(verdict, copying, return_exceptions=True)
            await call.code()
        except grpc.aio.AioRpcError as error:
            raise from_rpc(error, peer) from None
        except (TransferError, zmq.ZMQError) as error:
            raise PeerLost(f"The KV hand-off from {peer.id} failed: {error}.", member=peer.id) from None
        finally:
            call.cancel()
        self.blocks_received += len(blocks)
        return prefilled

    async def _copy(
        self, peer: Peer, lease: Lease, request: PrefillRequest, blocks: Sequence[int], vacated: Event | None
    ) -> None:
        route = self._routes.to(peer, lease)
        with ExitStack() as stack:
            lanes = [stack.enter_context(route.connection())]
            if (source := await route.source()) is None:
                more = min(lease.lanes - 1, route.spare_lanes, len(blocks) * self._memory.block_bytes // _LANE_BYTES)
                lanes += [stack.enter_context(route.connection()) for _ in range(more)]
            delivery = Delivery(lease, request.fingerprint, source, self._memory, request.first_block, blocks)
            for lane, dealer in enumerate(lanes):
                await dealer.send(delivery.acknowledgement(lane, len(lanes)))
            if vacated is not None and not vacated.done():
                await asyncio.to_thread(vacated.wait)
            turns = cycle(lanes)
            while not delivery.complete:
                message = [frame.buffer for frame in await next(turns).recv_multipart(copy=False)]
                await route.run(partial(delivery.take, message))
                await lanes[0].send(delivery.acknowledgement())


async def _reply(call: "grpc.aio.UnaryStreamCall[PrefillRequest, PrefillReply]", kind: str) -> PrefillReply:
    reply = await call.read()
    if not isinstance(reply, PrefillReply) or reply.WhichOneof("kind") != kind:
        raise TransferError("the call ended early")
    return reply
