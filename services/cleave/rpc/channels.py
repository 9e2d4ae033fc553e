"""One channel to each member that this process calls."""

import asyncio
import time

import grpc

from cleave.errors import PeerUnavailable
from cleave.rpc import options
from cleave.rpc.secret import MEMBER_NAME, tls_identity
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Peer

_FORGET_AFTER = 60  # seconds


class Channels:
    def __init__(self, settings: Settings) -> None:
        self._secret = settings.cluster_secret
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._last_used: dict[str, float] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def get(self, peer: Peer) -> grpc.aio.Channel:
        if peer.id not in self._channels:
            self._forget_departed()
            self._channels[peer.id] = self._dial(peer.address)
        self._last_used[peer.id] = time.monotonic()
        return self._channels[peer.id]

    async def connected(self, peer: Peer) -> grpc.aio.Channel:
        """A call that fails after this may have reached the peer. gRPC's status alone does not tell."""
        channel = self.get(peer)
        while (state := channel.get_state(try_to_connect=True)) != grpc.ChannelConnectivity.READY:
            if state in (grpc.ChannelConnectivity.TRANSIENT_FAILURE, grpc.ChannelConnectivity.SHUTDOWN):
                raise PeerUnavailable(f"{peer.id} cannot be reached.", member=peer.id)
            await channel.wait_for_state_change(state)
        return channel

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(channel.close(None) for channel in self._channels.values()))

    def _dial(self, address: str) -> grpc.aio.Channel:
        if self._secret is None:
            return grpc.aio.insecure_channel(address, options.CHANNEL)
        identity = tls_identity(self._secret)
        credentials = grpc.ssl_channel_credentials(identity.authority, identity.key, identity.certificate)
        return grpc.aio.secure_channel(
            address, credentials, (*options.CHANNEL, ("grpc.ssl_target_name_override", MEMBER_NAME))
        )

    def _forget_departed(self) -> None:
        for member, used in list(self._last_used.items()):
            connected = self._channels[member].get_state() == grpc.ChannelConnectivity.READY
            if not connected and time.monotonic() - used > _FORGET_AFTER:
                del self._last_used[member]
                closing = asyncio.create_task(self._channels.pop(member).close(None))
                self._closing.add(closing)
                closing.add_done_callback(self._closing.discard)
