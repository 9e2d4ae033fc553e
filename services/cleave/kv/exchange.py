"""Opens all that takes KV out of a worker or brings it in. Both roles have the same."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from cleave.kv.lender import BlockLender
from cleave.kv.manager import KVCacheManager
from cleave.kv.receiver import KVReceiver
from cleave.kv.sender import KVSender, open_sender
from cleave.kv.sources.base import BlockSource
from cleave.kv.sources.peer import Directory, PeerSource
from cleave.kv.sources.prefill import PrefillSource
from cleave.kv.tiers.opening import open_tiers
from cleave.rpc.channels import Channels
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Peer


class KVExchange(NamedTuple):
    sender: KVSender
    receiver: KVReceiver
    lender: BlockLender
    sources: list[BlockSource]  # nearest first


@asynccontextmanager
async def open_exchange(
    settings: Settings, kv: KVCacheManager, fingerprint: str, channels: Channels, own: Peer, directory: Directory
) -> AsyncIterator[KVExchange]:
    """It is opened before the engine's thread starts, and closed after that and all fetches have ended."""
    async with AsyncExitStack() as stack:
        sender = await stack.enter_async_context(open_sender(settings, kv.memory, fingerprint))
        receiver = KVReceiver(settings, kv.memory)
        stack.push_async_callback(receiver.close)
        sources = open_tiers(settings, kv, fingerprint, stack)
        sources.append(PeerSource(settings, channels, receiver, fingerprint, directory))
        sources.append(PrefillSource(settings, channels, receiver, fingerprint, own))
        yield KVExchange(sender, receiver, BlockLender(kv, sender, fingerprint), sources)
