"""What a transport does. Handles and acknowledgements travel over ZMQ whichever it is, and the receiver copies."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from cleave.kv.memory import Bytes, Frame, KVMemory, OutOfReach, Shard
from cleave.v1.prefill_pb2 import Handle, SharedPool

# Given a handle and its frames, fills these blocks of the receiver, and is done when it returns. Raises TransferError.
Copy = Callable[[Handle, Sequence[Frame], Sequence[int]], None]
Local = TypeVar("Local", bound=KVMemory)


class TransferError(Exception):
    """A KV transfer cannot go on. The message says why."""


@dataclass
class Transport(ABC, Generic[Local]):
    """Each end has one over its own memory. The receiver chooses, and names its choice to the sender."""

    memory: Local
    name: ClassVar[str]
    handle_bytes: ClassVar[int]  # about as much KV as one handle should name
    lane_bytes: ClassVar[int] = sys.maxsize  # of KV, that make one more connection worth its while
    encloses: ClassVar[bool] = False

    def describe(self, place: SharedPool) -> None:
        """At the sender: adds to a lease what the receiver needs besides the memory's own `place`."""

    def enclose(self, handle: Handle) -> Frame:
        """At the sender and off the event loop, if it `encloses`: the frame that follows the handle."""
        raise NotImplementedError

    @abstractmethod
    def open(self, place: SharedPool) -> AbstractContextManager[Copy]:
        """At the receiver, for all transfers from one pool, and off the event loop. Raises `OutOfReach`."""


class DirectTransport(Transport[Local], Generic[Local, Bytes]):
    """The receiver reads the sender's pool itself. While that is open, it outlives even a dead sender."""

    @contextmanager
    def open(self, place: SharedPool) -> Iterator[Copy]:
        places = {self.memory.heads_of(shard): shard for shard in place.shards or [place]}
        if sorted(head for heads in places for head in heads) != list(self.memory.heads):
            raise OutOfReach("its shards do not add up to the model's heads")

        def copy(handle: Handle, frames: Sequence[Frame], blocks: Sequence[int]) -> None:
            if frames:
                raise TransferError("a handle has the wrong frames")
            if max(handle.blocks) >= min(shard.blocks for shard in places.values()):
                raise TransferError("a block lies outside its pool")
            self._pull(shards, list(handle.blocks), blocks)

        with ExitStack() as stack:
            shards = [Shard(heads, stack.enter_context(self._open_shard(shard))) for heads, shard in places.items()]
            yield copy

    @abstractmethod
    def _open_shard(self, place: SharedPool) -> AbstractContextManager[Bytes]: ...

    @abstractmethod
    def _pull(self, shards: list[Shard[Bytes]], theirs: Sequence[int], blocks: Sequence[int]) -> None:
        """Copies the sender's blocks `theirs` to `blocks`. Each head is in exactly one of its `shards`."""
