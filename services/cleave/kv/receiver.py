"""The receiving end of KV transfers: takes a lease's handles over ZMQ, and copies the blocks that they name."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle

import zmq
import zmq.asyncio

from cleave.kv.allocation import transports_for
from cleave.kv.cipher import FrameCipher
from cleave.kv.handles import LANES, ZMQ_USER, read_handle
from cleave.kv.manager import PinnedBlocks
from cleave.kv.memory import Frame, KVMemory
from cleave.kv.routes import Route
from cleave.kv.transports.base import Copy, TransferError
from cleave.kv.transports.frames import Frames
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Peer
from cleave.v1.prefill_pb2 import Acknowledgement, Handle, Lease

log = logging.getLogger(__name__)

_KEPT_ROUTES = 64  # each has a thread and up to 19 sockets, and any worker of a cluster may be a sender


class KVReceiver:
    def __init__(self, settings: Settings, memory: KVMemory) -> None:
        self._block_bytes = memory.block_bytes
        self._transports = transports_for(memory, settings, receiving=True)
        self._context = zmq.asyncio.Context(io_threads=LANES)
        self._context.set(zmq.MAX_SOCKETS, 8192 + settings.max_num_seqs)
        self._io_threads = cycle(range(LANES))
        self._routes: dict[tuple[str, bytes], Route] = {}  # the least recently used first
        self._watches: dict[Route, asyncio.Task[None]] = {}

    async def close(self) -> None:
        for watch in self._watches.values():
            watch.cancel()
        await asyncio.gather(*self._watches.values(), return_exceptions=True)
        self._context.destroy(linger=0)

    async def receive(self, peer: Peer, lease: Lease, fingerprint: str, pinned: PinnedBlocks) -> None:
        """Nothing writes to the blocks once this has ended in any way. It uses up the lease."""
        if not (key := lease.key):
            raise TransferError("its lease has no key")
        lease.ClearField("key")  # a second transfer under it would repeat nonces
        route = self._route_to(peer, lease)
        with ExitStack() as stack:
            lanes = [stack.enter_context(route.connection())]
            transport, copy = await asyncio.shield(route.opened)
            worth = len(pinned.blocks) * self._block_bytes // transport.lane_bytes
            for _ in range(min(lease.lanes - 1, route.spare_lanes, worth)):
                lanes.append(stack.enter_context(route.connection()))
            cipher, ciphers = FrameCipher(key), [FrameCipher(key, lane) for lane in range(len(lanes))]

            async def acknowledge(lane: int, acknowledgement: Acknowledgement) -> None:
                sealed = ciphers[lane].seal(acknowledgement.SerializeToString())
                await lanes[lane].send_multipart([lease.id, bytes([lane]), sealed])

            for lane in range(len(lanes)):
                await acknowledge(lane, Acknowledgement(transport=transport.name, lanes=len(lanes)))
            if pinned.vacated is not None and not pinned.vacated.done():
                await asyncio.to_thread(pinned.vacated.wait)
            wanted, turns = range(pinned.first_block, pinned.first_block + len(pinned.blocks)), cycle(lanes)
            while wanted:
                data, *frames = [frame.buffer for frame in await next(turns).recv_multipart(copy=False)]
                handle = read_handle(cipher.open(data), lease, fingerprint, wanted)
                blocks = pinned.blocks[-len(wanted) :][: len(handle.blocks)]
                await route.run(partial(_open_and_copy, cipher, copy, handle, frames, blocks))
                wanted = wanted[len(handle.blocks) :]
                await acknowledge(0, Acknowledgement(next_block=wanted.start))

    def _route_to(self, peer: Peer, lease: Lease) -> Route:
        """A route goes with its sender: an open pool would keep the memory that the sender's replacement needs."""
        host = peer.address.rpartition(":")[0]
        address = f"tcp://{host}:{lease.port}"
        if (route := self._routes.pop(key := (address, lease.pool.token), None)) is None:
            self._make_room()
            dial = partial(self._socket, lease.password, ipv6=":" in host)
            route = Route(dial, address, self._transports, lease.pool, peer.id)
            self._watches[route] = asyncio.create_task(route.outlive_sender())
            self._watches[route].add_done_callback(partial(self._forget, key, route))
        self._routes[key] = route
        return route

    def _make_room(self) -> None:
        unused = [key for key, route in self._routes.items() if not route.busy]
        for key in unused[: max(0, len(self._routes) + 1 - _KEPT_ROUTES)]:
            self._watches[self._routes.pop(key)].cancel()

    def _forget(self, key: tuple[str, bytes], route: Route, watch: asyncio.Task[None]) -> None:
        del self._watches[route]
        if self._routes.get(key) is route:
            del self._routes[key]
        route.end()
        if not watch.cancelled() and (error := watch.exception()):
            log.warning("Cannot watch the KV sender at %s: %s", key[0], error)

    def _socket(self, password: str, *, ipv6: bool) -> zmq.asyncio.Socket:
        dealer = self._context.socket(zmq.DEALER)
        dealer.affinity = 1 << next(self._io_threads)  # ZMQ would give connections made at once the same thread
        dealer.ipv6 = ipv6
        dealer.linger = 0
        dealer.maxmsgsize = max(self._block_bytes, Frames.handle_bytes) + (1 << 16)
        dealer.tcp_keepalive, dealer.tcp_keepalive_idle, dealer.tcp_keepalive_intvl = 1, 30, 5
        dealer.plain_username, dealer.plain_password = ZMQ_USER.encode(), password.encode()
        return dealer


def _open_and_copy(cipher: FrameCipher, copy: Copy, handle: Handle, frames: Sequence[Frame], blocks: list[int]) -> None:
    copy(handle, [cipher.open(frame) for frame in frames], blocks)
