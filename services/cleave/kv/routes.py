"""What a receiver keeps open between transfers, as opening it is slow: connections to a sender, and its pool."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import zmq
import zmq.asyncio

from cleave.kv.handles import LANES
from cleave.kv.memory import OutOfReach
from cleave.kv.transports.base import Copy, Transport
from cleave.v1.prefill_pb2 import SharedPool

log = logging.getLogger(__name__)

_IDLE_CONNECTIONS = 2 * LANES
_LINGER_MS = 5000  # the last acknowledgement may still be queued when a connection closes

Dial = Callable[[], zmq.asyncio.Socket]


class Route:
    """To one sender's pool. A thread of its own opens the pool, copies and closes it, in that order."""

    def __init__(
        self, dial: Dial, address: str, transports: list[Transport[Any]], place: SharedPool, sender: str
    ) -> None:
        self._dial = dial
        self._address = address
        self._thread = ThreadPoolExecutor(1, "kv transfer")
        self._pool = ExitStack()
        self._idle: list[zmq.asyncio.Socket] = []
        self._users = 0
        self._over = False
        self.opened = asyncio.wrap_future(self._thread.submit(self._open, transports, place, sender))

    @property
    def busy(self) -> bool:
        return self._users > 0

    @property
    def spare_lanes(self) -> int:
        """With many transfers at once each keeps to one connection, or the first handle of each would take too long."""
        return LANES - self._users

    async def run(self, copy: Callable[[], None]) -> None:
        """Even when it is cancelled, this ends only once `copy` is not running."""
        job = self._thread.submit(copy)
        result = asyncio.wrap_future(job)
        try:
            await asyncio.shield(result)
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
        """For one transfer. It serves another only if this one ends well, so no stray handle waits in it."""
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
        """Closes it as soon as its transfers have ended."""
        self._over = True
        while self._idle:
            self._idle.pop().close(_LINGER_MS)
        self._close_if_unused()

    def _open(self, transports: list[Transport[Any]], place: SharedPool, sender: str) -> tuple[Transport[Any], Copy]:
        """The first transport that reaches the pool. The last reaches any."""
        for transport in transports[:-1]:
            try:
                return transport, self._pool.enter_context(transport.open(place))
            except OutOfReach as error:
                log.info("KV from %s cannot come by %s, as its pool is out of reach: %s", sender, transport.name, error)
        return transports[-1], self._pool.enter_context(transports[-1].open(place))

    def _close_if_unused(self) -> None:
        if self._over and not self._users:
            self._thread.submit(self._pool.close)
            self._thread.shutdown(wait=False)
