"""The other workers of this fingerprint, in either role, as a block source: each gives what its cache holds."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from cleave.errors import CleaveError, PeerUnavailable
from cleave.kv.index import STRIDE
from cleave.kv.manager import PinnedBlocks
from cleave.kv.receiver import KVReceiver
from cleave.kv.sources.base import BlockSource, Fetched, MissingKV, PrefixHolder
from cleave.kv.sources.lease import last_reply, leasing, next_reply
from cleave.kv.sources.shunning import Shunning
from cleave.rpc.channels import Channels
from cleave.settings import Settings
from cleave.v1.blocks_pb2 import BlocksRequest
from cleave.v1.blocks_pb2_grpc import BlocksStub
from cleave.v1.cluster_pb2 import Peer

# A holder answers from its event loop, whatever its engine is doing. So one that takes longer is frozen or cut off.
_ANSWER_SECONDS = 1.0
_SLOWDOWN = 10  # a copy is given up at this many times its usual time, beyond the time to answer


class Directory(ABC):
    @abstractmethod
    async def holders(self, hashes: Sequence[bytes], blocks: range) -> list[PrefixHolder]:
        """A few other workers that may have some of these `blocks` of a sequence, the deepest first. Never raises."""


class PeerSource(BlockSource):
    name = "peer"

    def __init__(
        self, settings: Settings, channels: Channels, receiver: KVReceiver, fingerprint: str, directory: Directory
    ) -> None:
        super().__init__()
        self._size, self._local_tokens = settings.block_size, settings.local_prefill_tokens
        self._channels, self._receiver, self._fingerprint, self._directory = channels, receiver, fingerprint, directory
        self._shunned = Shunning()

    async def fetch(self, missing: MissingKV, pinned: PinnedBlocks) -> Fetched:
        first, filled, failure = pinned.first_block, 0, None
        asked: dict[str, int] = {}  # holders, and how many blocks were filled after each
        async with aclosing(self._holders(missing)) as holders:
            async for peer, depth in holders:
                # The index knows a holder's depth only to the last landmark.
                useless = depth + STRIDE <= first + filled or asked.get(peer.id) == filled
                if useless or peer.id in self._shunned:
                    continue
                rest = pinned._replace(blocks=pinned.blocks[filled:], first_block=0)
                try:
                    filled += await self._read(peer, missing.hashes[first + filled :][: len(rest.blocks)], rest)
                except CleaveError as error:
                    failure = error
                    self._shunned.failed(peer.id)
                asked[peer.id] = filled
                if filled == len(pinned.blocks):
                    break
        if failure is not None and not filled:
            raise failure
        return Fetched(filled)

    async def _holders(self, missing: MissingKV) -> AsyncGenerator[PrefixHolder, None]:
        if missing.holder is not None and missing.holder.depth > missing.blocks.start:
            yield missing.holder
        found = await self._directory.holders(missing.hashes, missing.blocks)
        left = len(missing.token_ids) - 1 - self._size * (found[0].depth if found else 0)
        # Where prefill has to compute some, it needs all that is before it too, and passes that on.
        if missing.prefill is None or left <= max(self._local_tokens, self._size):
            # A deeper one may have only the end, such as a reply whose prompt another keeps. So it is asked again.
            for holder in (*found, *reversed(found[:-1])):
                yield holder

    async def _read(self, peer: Peer, hashes: Sequence[bytes], pinned: PinnedBlocks) -> int:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS) as deadline:
                stub = BlocksStub(await self._channels.connected(peer))
                call = stub.Read(BlocksRequest(fingerprint=self._fingerprint, hashes=hashes))
                with leasing(call, peer):
                    if not (found := await next_reply(call)).blocks:
                        return 0
                    usual, now = self.rate.seconds(found.blocks * self._size), asyncio.get_running_loop().time()
                    deadline.reschedule(None if usual is None else now + _ANSWER_SECONDS + _SLOWDOWN * usual)
                    pinned = pinned._replace(blocks=pinned.blocks[: found.blocks])
                    verdict = await last_reply(
                        call, self._receiver.receive(peer, found.lease, self._fingerprint, pinned)
                    )
                    self._shunned.delivered(peer.id)
                    return min(verdict.blocks, len(pinned.blocks))
        except TimeoutError:
            raise PeerUnavailable(f"{peer.id} is too slow to give its blocks.", member=peer.id) from None
