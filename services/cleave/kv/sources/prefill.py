"""A prefill worker as a block source: it computes what it lacks, in one Prefill call for each fetch."""

import asyncio

import grpc
import zmq

from cleave.errors import PeerLost
from cleave.kv.manager import PinnedBlocks
from cleave.kv.receiver import KVReceiver
from cleave.kv.sources.base import BlockSource, Fetched, MissingKV
from cleave.kv.transports.base import TransferError
from cleave.rpc.channels import Channels
from cleave.rpc.status import from_rpc
from cleave.settings import Settings
from cleave.v1.prefill_pb2 import PrefillReply, PrefillRequest
from cleave.v1.prefill_pb2_grpc import PrefillStub


class PrefillSource(BlockSource):
    name = "prefill"
    computes = True

    def __init__(self, settings: Settings, channels: Channels, receiver: KVReceiver, fingerprint: str) -> None:
        super().__init__()
        self._size = settings.block_size
        self._channels, self._receiver, self._fingerprint = channels, receiver, fingerprint

    def offer(self, missing: MissingKV) -> int:
        known = len(missing.token_ids) - 1
        return 0 if missing.prefill is None else -(-known // self._size) - missing.computed // self._size

    async def fetch(self, missing: MissingKV, pinned: PinnedBlocks) -> Fetched:
        peer = missing.prefill
        assert peer is not None
        request = PrefillRequest(
            fingerprint=self._fingerprint,
            job=missing.job,
            generated=missing.token_ids[len(missing.job.token_ids) :],
            first_block=pinned.first_block,
            score=missing.scored,
        )
        call = PrefillStub(await self._channels.connected(peer)).Prefill(request)
        try:
            lease = (await _reply(call, "lease")).lease
            # The sender ends the call when the transfer stalls, and keepalive ends it when the sender does.
            verdict = asyncio.create_task(_reply(call, "prefilled"))
            copying = asyncio.create_task(self._receiver.receive(peer, lease, self._fingerprint, pinned))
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
            raise PeerLost(f"The KV transfer from {peer.id} failed: {error}.", member=peer.id) from None
        finally:
            call.cancel()
        return Fetched(len(pinned.blocks), prefilled)


async def _reply(call: "grpc.aio.UnaryStreamCall[PrefillRequest, PrefillReply]", kind: str) -> PrefillReply:
    reply = await call.read()
    if not isinstance(reply, PrefillReply) or reply.WhichOneof("kind") != kind:
        raise TransferError("the call ended early")
    return reply
