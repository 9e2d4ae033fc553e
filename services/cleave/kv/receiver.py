"""The receiving end of KV hand-offs: one Prefill call and one ZMQ connection for each."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext

import grpc
import zmq
import zmq.asyncio

from cleave.errors import PeerLost
from cleave.kv.handles import Delivery, TransferError
from cleave.kv.memory import Blocks, open_pool
from cleave.rpc.channels import Channels
from cleave.rpc.secret import curve_keypair
from cleave.rpc.status import from_rpc
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Peer
from cleave.v1.prefill_pb2 import Lease, Prefilled, PrefillReply, PrefillRequest
from cleave.v1.prefill_pb2_grpc import PrefillStub


class Receiver:
    """Copies on the event loop itself, so nothing writes to a fetch's blocks once `fetch` has ended in any way."""

    def __init__(self, settings: Settings, channels: Channels, memory: Blocks) -> None:
        self.blocks_received = 0
        self._channels = channels
        self._memory = memory
        self._frames_only = settings.kv_transport == "frames"
        self._keys = None if settings.cluster_secret is None else curve_keypair(settings.cluster_secret)
        self._context = zmq.asyncio.Context()
        self._context.set(zmq.MAX_SOCKETS, 1024 + settings.max_num_seqs)

    def close(self) -> None:
        self._context.destroy(linger=0)

    async def fetch(self, peer: Peer, request: PrefillRequest, blocks: Sequence[int]) -> Prefilled:
        """Fills `blocks` with the sequence's KV from `request.first_block` on. After an error they hold garbage."""
        call = PrefillStub(self._channels.get(peer)).Prefill(request)
        try:
            lease = (await _reply(call, "lease")).lease
            # The sender ends the call when the transfer stalls, and keepalive ends it when the sender does.
            verdict = asyncio.create_task(_reply(call, "prefilled"))
            copying = asyncio.create_task(self._copy(peer, lease, request, blocks))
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

    async def _copy(self, peer: Peer, lease: Lease, request: PrefillRequest, blocks: Sequence[int]) -> None:
        with (
            nullcontext() if self._frames_only else open_pool(lease.pool) as source,
            self._context.socket(zmq.DEALER) as dealer,
        ):
            delivery = Delivery(lease, request.fingerprint, source, self._memory, request.first_block, blocks)
            host = peer.address.rpartition(":")[0]
            dealer.ipv6 = ":" in host
            dealer.linger = 5000  # ms; the last acknowledgement is still queued when the socket closes
            dealer.maxmsgsize = self._memory.shape[1] + (1 << 16)
            if self._keys is not None:
                dealer.curve_publickey, dealer.curve_secretkey = self._keys
                dealer.curve_serverkey = self._keys[0]
            dealer.connect(f"tcp://{host}:{lease.port}")
            try:
                await dealer.send(delivery.acknowledgement())
                while not delivery.complete:
                    delivery.take([frame.buffer for frame in await dealer.recv_multipart(copy=False)])
                    await dealer.send(delivery.acknowledgement())
                    if not delivery.complete:
                        await asyncio.sleep(0)  # the next handle may be waiting already, and tokens go first
            except BaseException:
                dealer.linger = 0
                raise


async def _reply(call: "grpc.aio.UnaryStreamCall[PrefillRequest, PrefillReply]", kind: str) -> PrefillReply:
    reply = await call.read()
    if not isinstance(reply, PrefillReply) or reply.WhichOneof("kind") != kind:
        raise TransferError("the call ended early")
    return reply
