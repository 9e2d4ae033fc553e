"""The calling end of a link: one long-lived call that carries all of a process's streams to one peer."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable
from typing import Any, Generic, Protocol, TypeVar

import grpc

from cleave.errors import CleaveError, PeerUnavailable
from cleave.rpc.channels import Channels
from cleave.rpc.status import from_rpc, lost
from cleave.v1.cluster_pb2 import Peer

log = logging.getLogger(__name__)

Start = TypeVar("Start")
Start_contra = TypeVar("Start_contra", contravariant=True)
Message = TypeVar("Message")
Dial = Callable[[grpc.aio.Channel], grpc.aio.StreamStreamCall[Any, Message]]


class Orders(Protocol[Start_contra]):
    def __call__(self, *, starts: Iterable[Start_contra], cancels: Iterable[int]) -> object: ...


class ClientLink(Generic[Start, Message]):
    """Orders given in one turn of the event loop leave as one message. `broken` is called once, unless closed."""

    def __init__(
        self,
        peer: Peer,
        channels: Channels,
        dial: Dial[Message],
        orders: Orders[Start],
        receive: Callable[[Message], None],
        broken: Callable[[CleaveError], None],
    ) -> None:
        self._receive = receive
        self._broken = broken
        self._orders = orders
        self._starts: list[Start] = []
        self._cancels: list[int] = []
        self._pending = asyncio.Event()
        self._reader = asyncio.create_task(self._read(peer, channels, dial))

    def start(self, start: Start) -> None:
        self._starts.append(start)
        self._pending.set()

    def cancel(self, stream: int) -> None:
        self._cancels.append(stream)
        self._pending.set()

    def close(self) -> None:
        self._reader.cancel()

    async def _write(self, call: grpc.aio.StreamStreamCall[Any, Message]) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the reader reports it
            while True:
                await self._pending.wait()
                self._pending.clear()
                orders = self._orders(starts=self._starts, cancels=self._cancels)
                self._starts, self._cancels = [], []
                await call.write(orders)

    async def _read(self, peer: Peer, channels: Channels, dial: Dial[Message]) -> None:
        error: CleaveError = lost(peer)
        try:
            with contextlib.ExitStack() as opened:
                call = dial(await channels.connected(peer))
                opened.callback(call.cancel)
                opened.callback(asyncio.create_task(self._write(call)).cancel)
                async for message in call:
                    self._receive(message)
        except PeerUnavailable as unreachable:
            error = unreachable
        except grpc.aio.AioRpcError as failure:
            error = from_rpc(failure, peer)
        except Exception:
            log.exception("The link to %s failed", peer.id)
        self._broken(error)
