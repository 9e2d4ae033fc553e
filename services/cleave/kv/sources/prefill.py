"""A prefill worker as a block source: it computes what it lacks, in one Prefill call for each fetch."""

from cleave.kv.manager import PinnedBlocks
from cleave.kv.receiver import KVReceiver
from cleave.kv.sources.base import BlockSource, Fetched, MissingKV
from cleave.kv.sources.lease import last_reply, leasing, next_reply
from cleave.rpc.channels import Channels
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Peer
from cleave.v1.prefill_pb2 import PrefillRequest
from cleave.v1.prefill_pb2_grpc import PrefillStub


class PrefillSource(BlockSource):
    """It names this worker, `own`, from which prefill then takes the earlier blocks that it lacks itself."""

    name = "prefill"
    computes = True

    def __init__(
        self, settings: Settings, channels: Channels, receiver: KVReceiver, fingerprint: str, own: Peer | None = None
    ) -> None:
        super().__init__()
        self._size = settings.block_size
        self._channels, self._receiver, self._fingerprint, self._own = channels, receiver, fingerprint, own

    def offer(self, missing: MissingKV) -> int:
        tokens = len(missing.token_ids) - (not missing.whole)
        return 0 if missing.prefill is None else -(-tokens // self._size) - missing.computed // self._size

    async def fetch(self, missing: MissingKV, pinned: PinnedBlocks) -> Fetched:
        peer = missing.prefill
        assert peer is not None
        request = PrefillRequest(
            fingerprint=self._fingerprint,
            job=missing.job,
            generated=missing.token_ids[len(missing.job.token_ids) :],
            first_block=pinned.first_block,
            score=missing.scored,
            holder=self._own if missing.hashes else None,
            whole=missing.whole,
            cache_lifetime=missing.lifetime,
        )
        call = PrefillStub(await self._channels.connected(peer)).Prefill(request)
        with leasing(call, peer):
            lease = (await next_reply(call)).lease
            reply = await last_reply(call, self._receiver.receive(peer, lease, self._fingerprint, pinned))
        return Fetched(len(pinned.blocks), reply.prefilled)
