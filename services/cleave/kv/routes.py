"""What a receiver keeps open between hand-offs, as opening it is slow: connections to a sender, and its pool."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from typing import Any, TypeVar

import zmq
import zmq.asyncio

from cleave.kv.handles import LANES
from cleave.kv.memory import KVMemory, OutOfReach, Source
from cleave.rpc.secret import curve_keypair
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Peer
from cleave.v1.prefill_pb2 import Lease, SharedPool

log = logging.getLogger(__name__)

_IDLE_CONNECTIONS = 2 * LANES
_LINGER_MS = 5000  # the last acknowledgement may still be queued when a connection closes

Result = TypeVar("Result")


class Route:
    """To one sender's pool. A thread of its own opens the pool, copies and closes it, in that order."""

    def __init__(self, dial: Callable[[], zmq.asyncio.Socket], address: str) -> None:
        self._dial = dial
        self._address = address
        self._thread = ThreadPoolExecutor(1, "hand-off")
        self._pool = ExitStack()
        self._source: asyncio.Future[Source[Any] | None] | None = None
        self._idle: list[zmq.asyncio.Socket] = []
        self._users = 0
        self._over = False

    @property
    def spare_lanes(self) -> int:
        """With many hand-offs at once each keeps to one connection, or the first handle of each would take too long."""
        return LANES - self._users

    def open_pool(self, memory: KVMemory, place: SharedPool, sender: str) -> None:
        def reach() -> Source[Any] | None:
            try:
                return self._pool.enter_context(memory.reach(place))
            except OutOfReach as error:
                log.info("KV from %s comes as frames, as its pool is out of reach: %s", sender, error)
                return None

        self._source = asyncio.wrap_future(self._thread.submit(reach))

    async def source(self) -> Source[Any] | None:
        return None if self._source is None else await asyncio.shield(self._source)

    async def run(self, copy: Callable[[], Result]) -> Result:
        """Even when it is cancelled, this ends only once `copy` is not running."""
        job = self._thread.submit(copy)
        result = asyncio.wrap_future(job)
        try:
            return await asyncio.shield(result)
        except asyncio.CancelledError:
            job.cancel()
            while not result.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([result])
            if not result.cancelled():
                result.exception()  # nobody is left to hear of it
            raise

    @contextmanager
    def connection(self) -> Iterator[zmq.asyncio.Socket]:
        """For one hand-off. It serves another only if this one ends well, so no stray handle waits in it."""
        dealer = self._idle.pop() if self._idle else self._dial()
        self._users += 1
        try:
            if not dealer.last_endpoint:
                dealer.connect(self._address)
            yield dealer
        except BaseException:
            dealer.close(0)
            raise
        else:
            if self._over or len(self._idle) == _IDLE_CONNECTIONS:
                dealer.close(_LINGER_MS)
            else:
                self._idle.append(dealer)
        finally:
            self._users -= 1
            self._close_if_unused()

    async def outlive_sender(self) -> None:
        """Returns when a connection that carries nothing breaks or cannot be made."""
        with self._dial() as sentinel:
            ends = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
            with sentinel.get_monitor_socket(ends) as events:
                try:
                    sentinel.connect(self._address)
                    await events.recv_multipart()
                finally:
                    sentinel.disable_monitor()

    def end(self) -> None:
        """Closes it as soon as its hand-offs have ended."""
        self._over = True
        while self._idle:
            self._idle.pop().close(_LINGER_MS)
        self._close_if_unused()

    def _close_if_unused(self) -> None:
        if self._over and not self._users:
            self._thread.submit(self._pool.close)
            self._thread.shutdown(wait=False)


class Routes:
    """A route goes with its sender: an open pool would keep the memory that the sender's replacement needs."""

    def __init__(self, settings: Settings, memory: KVMemory) -> None:
        self._memory = memory
        self._frames_only = settings.kv_transport == "frames"
        self._keys = None if settings.cluster_secret is None else curve_keypair(settings.cluster_secret)
        self._context = zmq.asyncio.Context(io_threads=LANES)
        self._context.set(zmq.MAX_SOCKETS, 8192 + settings.max_num_seqs)
        self._io_threads = cycle(range(LANES))
        self._routes: dict[tuple[str, bytes], Route] = {}
        self._watches: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        for watch in self._watches:
            watch.cancel()
        await asyncio.gather(*self._watches, return_exceptions=True)
        self._context.destroy(linger=0)

    def to(self, peer: Peer, lease: Lease) -> Route:
        host = peer.address.rpartition(":")[0]
        address = f"tcp://{host}:{lease.port}"
        if (key := (address, lease.pool.token)) not in self._routes:
            route = self._routes[key] = Route(lambda: self._socket(ipv6=":" in host), address)
            if not self._frames_only:
                route.open_pool(self._memory, lease.pool, peer.id)
            self._watches.add(watch := asyncio.create_task(route.outlive_sender()))
            watch.add_done_callback(lambda _: self._forget(key, watch))
        return self._routes[key]

    def _forget(self, key: tuple[str, bytes], watch: asyncio.Task[None]) -> None:
        self._watches.remove(watch)
        self._routes.pop(key).end()
        if not watch.cancelled() and (error := watch.exception()):
            log.warning("Cannot watch the KV sender at %s: %s", key[0], error)

    def _socket(self, *, ipv6: bool) -> zmq.asyncio.Socket:
        dealer = self._context.socket(zmq.DEALER)
        dealer.affinity = 1 << next(self._io_threads)  # ZMQ would give connections made at once the same thread
        dealer.ipv6 = ipv6
        dealer.linger = 0
        dealer.maxmsgsize = self._memory.block_bytes + (1 << 16)
        dealer.tcp_keepalive, dealer.tcp_keepalive_idle, dealer.tcp_keepalive_intvl = 1, 30, 5
        if self._keys is not None:
            dealer.curve_publickey, dealer.curve_secretkey = self._keys
            dealer.curve_serverkey = self._keys[0]
        return dealer
