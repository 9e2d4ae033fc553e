"""The sending end of KV transfers: one ZMQ socket for all of a worker's leases."""

import asyncio
import secrets
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator

from cleave.errors import StartupError
from cleave.kv.allocation import transports_for
from cleave.kv.cipher import KEY_BYTES, FrameCipher
from cleave.kv.handles import LANES, ZMQ_USER
from cleave.kv.memory import KVMemory
from cleave.kv.transports.base import TransferError, Transport
from cleave.settings import Settings
from cleave.v1.prefill_pb2 import Acknowledgement, Handle, Lease

_MOST_BLOCKS = 4096  # in a handle, which keeps it under 64 KiB
_HANDLES_IN_FLIGHT = 2  # for each lane
_STALL_SECONDS = 5.0
_ZAP_DOMAIN = "cleave"


class Transfer:
    """One lease's handles. Its blocks must stay held until `finish` returns or the lease is given up."""

    def __init__(self, sender: "KVSender", lease: Lease, first_block: int) -> None:
        self.lease = lease
        self._sender = sender
        self._first_block = self._sent = self._acknowledged = first_block
        self._routes: dict[int, bytes] = {}  # by lane
        self._lanes = 1
        self._handles = 0
        self._transport: Transport[Any] | None = None  # the receiver's choice
        self._heard = asyncio.Event()
        self._cipher = FrameCipher(lease.key)
        self._lane_ciphers = {bytes([lane]): FrameCipher(lease.key, lane) for lane in range(LANES)}

    def hear(self, route: bytes, lane: bytes, sealed: bytes) -> None:
        try:
            acknowledgement = Acknowledgement.FromString(bytes(self._lane_ciphers[lane].open(sealed)))
        except (KeyError, TransferError):
            return  # it is not the receiver's
        if self._transport is None:
            self._transport = self._sender.transports.get(acknowledgement.transport)
            self._lanes = min(acknowledgement.lanes or 1, LANES)
        if lane[0] < self._lanes and lane[0] not in self._routes:
            self._routes[lane[0]] = route
        elif route == self._routes.get(0) and self._acknowledged < acknowledgement.next_block <= self._sent:
            self._acknowledged = acknowledgement.next_block
        else:
            return
        self._heard.set()

    async def send(self, blocks: Sequence[int]) -> None:
        """Hands over those of `blocks`, the sequence's finished blocks from its start, that have not gone yet.

        The steps that write them must have run, not just been queued.
        """
        sender, lease = self._sender, self.lease
        while self._sent < len(blocks):
            await self._await_receiver(unacknowledged=len(blocks))
            if (transport := self._transport) is None:
                raise TransferError("the receiver has chosen a transport that this worker lacks")
            count = min(max(1, transport.handle_bytes // transport.memory.block_bytes), _MOST_BLOCKS)
            await self._await_receiver(unacknowledged=count * (_HANDLES_IN_FLIGHT * self._lanes - 1))
            some = blocks[self._sent : self._sent + count]
            handle = Handle(lease=lease.id, fingerprint=sender.fingerprint, pool=lease.pool.token, blocks=some)
            handle.first_block = self._sent
            frames = [self._cipher.seal(handle.SerializeToString())]
            if transport.encloses:
                frames.append(await asyncio.to_thread(self._enclose, transport, handle))
            route = self._routes[self._handles % self._lanes]
            self._sent, self._handles = self._sent + len(some), self._handles + 1
            try:
                await sender.socket.send_multipart([route, *frames], zmq.DONTWAIT, copy=False)
            except zmq.ZMQError as error:
                raise TransferError(f"the receiver cannot be reached: {error}") from None

    async def finish(self) -> None:
        await self._await_receiver(unacknowledged=0)
        self._sender.blocks_sent += self._sent - self._first_block

    def _enclose(self, transport: Transport[Any], handle: Handle) -> memoryview:
        return self._cipher.seal(transport.enclose(handle))

    async def _await_receiver(self, unacknowledged: int) -> None:
        while len(self._routes) < self._lanes or self._sent - self._acknowledged > unacknowledged:
            self._heard.clear()
            try:
                async with asyncio.timeout(_STALL_SECONDS):
                    await self._heard.wait()
            except TimeoutError:
                raise TransferError(f"nothing came to port {self.lease.port} for {_STALL_SECONDS:g} s") from None


class KVSender:
    def __init__(
        self, settings: Settings, router: zmq.asyncio.Socket, memory: KVMemory, fingerprint: str, password: str
    ) -> None:
        self.socket = router
        self.transports = {each.name: each for each in transports_for(memory, settings, receiving=False)}
        self.fingerprint = fingerprint
        self.blocks_sent = 0
        self._place, self._password = memory.place, password
        self._port = int(router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._transfers: dict[bytes, Transfer] = {}

    @contextmanager
    def transfer(self, first_block: int) -> Iterator[Transfer]:
        lease = Lease(id=secrets.token_bytes(16), port=self._port, pool=self._place, lanes=LANES)
        lease.key, lease.password = secrets.token_bytes(KEY_BYTES), self._password
        for transport in self.transports.values():
            transport.describe(lease.pool)
        self._transfers[lease.id] = Transfer(self, lease, first_block)
        try:
            yield self._transfers[lease.id]
        finally:
            del self._transfers[lease.id]

    async def listen(self) -> None:
        while True:
            match await self.socket.recv_multipart():
                case [route, lease, lane, sealed] if lease in self._transfers:
                    self._transfers[lease].hear(route, lane, sealed)


@asynccontextmanager
async def open_sender(settings: Settings, memory: KVMemory, fingerprint: str) -> AsyncIterator[KVSender]:
    with ExitStack() as stack:
        context = zmq.asyncio.Context(io_threads=LANES)
        stack.callback(context.destroy, linger=0)
        router = context.socket(zmq.ROUTER)
        router.router_mandatory = True  # an error where the default drops the message
        router.maxmsgsize = 4096
        router.tcp_keepalive, router.tcp_keepalive_idle = 1, 30
        router.backlog = 1024
        # ZMQ would buffer a stranger's message of any number of frames. Only that is what the password is against.
        password = secrets.token_hex(16)
        authenticator = AsyncioAuthenticator(context)
        authenticator.configure_plain(_ZAP_DOMAIN, {ZMQ_USER: password})
        authenticator.start()
        stack.callback(authenticator.stop)
        router.plain_server = True
        router.zap_domain, router.zap_enforce_domain = _ZAP_DOMAIN.encode(), True
        _bind(router, settings.bind_host, settings.kv_port)
        sender = KVSender(settings, router, memory, fingerprint, password)
        stack.callback(asyncio.create_task(sender.listen()).cancel)
        yield sender


def _bind(router: zmq.asyncio.Socket, host: str, port: int) -> None:
    try:
        address = host.strip("[]")
        router.ipv6 = ":" in address
        # ZMQ binds addresses, not names.
        router.bind(f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{socket.gethostbyname(host)}:{port}")
    except (OSError, zmq.ZMQError) as error:
        raise StartupError(f"Cannot listen for KV transfers on {host}:{port} (--kv-port): {error}") from None
