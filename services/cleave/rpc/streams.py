"""Streams routed over links: each stream has a number, a link, and a listener that hears what comes for it."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Generic, Protocol, TypeVar

from cleave.errors import CleaveError
from cleave.rpc.channels import Channels
from cleave.rpc.link import ClientLink, Dial, Message, Orders, Start
from cleave.v1.cluster_pb2 import Peer


class Numbered(Protocol):
    @property
    def stream(self) -> int: ...


Item = TypeVar("Item", bound=Numbered)
Item_contra = TypeVar("Item_contra", contravariant=True)


class Listener(Protocol[Item_contra]):
    def receive(self, item: Item_contra) -> None: ...

    def fail(self, error: CleaveError) -> None:
        """The stream's link broke."""


class Streams(Generic[Start, Message, Item]):
    """Numbers are never used twice, so whatever still comes for a closed stream is dropped."""

    def __init__(
        self, channels: Channels, dial: Dial[Message], orders: Orders[Start], items: Callable[[Message], Iterable[Item]]
    ) -> None:
        self._channels = channels
        self._dial = dial
        self._orders = orders
        self._items = items
        self._numbers = itertools.count(1)
        self._links: dict[str, ClientLink[Start, Message]] = {}
        self._open: dict[int, tuple[Listener[Item], ClientLink[Start, Message]]] = {}

    def open(self, peer: Peer, listener: Listener[Item]) -> int:
        stream = next(self._numbers)
        self._open[stream] = listener, self._link(peer)
        return stream

    def start(self, peer: Peer, start: Start) -> None:
        self._link(peer).start(start)

    def close(self, stream: int, *, cancel: bool) -> None:
        """`cancel` tells the peer, which is needed unless the peer ended the stream itself."""
        if (entry := self._open.pop(stream, None)) and cancel:
            entry[1].cancel(stream)

    def close_all(self) -> None:
        for link in self._links.values():
            link.close()

    def _link(self, peer: Peer) -> ClientLink[Start, Message]:
        if (member := peer.id) not in self._links:
            own = Peer(id=member, address=peer.address)  # a view would keep alive the whole message that it came in
            self._links[member] = ClientLink(
                own, self._channels, self._dial, self._orders, self._receive, partial(self._break, member)
            )
        return self._links[member]

    def _receive(self, message: Message) -> None:
        for item in self._items(message):
            if entry := self._open.get(item.stream):
                entry[0].receive(item)

    def _break(self, member: str, error: CleaveError) -> None:
        broken = self._links.pop(member)
        for stream in [stream for stream, (_, link) in self._open.items() if link is broken]:
            if entry := self._open.pop(stream, None):
                entry[0].fail(error)
