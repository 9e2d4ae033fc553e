"""The bytes of a KV pool, wherever they lie: on the host or a GPU, in one piece or in a group's shards of heads.

Every `Ops` keeps a block as [layers, kv heads, a head's keys and values], so heads regroup without being understood.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from cleave.errors import StartupError
from cleave.ops.base import KVLayout
from cleave.ops.device import Event
from cleave.v1.prefill_pb2 import SharedPool

Blocks = NDArray[np.uint8]  # [blocks, block bytes]
Frame = bytes | memoryview
Bytes = TypeVar("Bytes")
Own = TypeVar("Own")
Foreign = TypeVar("Foreign")


class OutOfReach(Exception):
    """Another process's pool cannot be opened from here. The message says why."""


@dataclass(frozen=True, eq=False)
class Shard(Generic[Bytes]):
    """Some KV heads of every block."""

    heads: range
    memory: Bytes

    def overlap(self, heads: range) -> tuple[slice, slice]:
        """Where the heads that both have lie in this shard, and among `heads`. Both are empty if there are none."""
        start = max(self.heads.start, heads.start)
        stop = max(start, min(self.heads.stop, heads.stop))
        return slice(start - self.heads.start, stop - self.heads.start), slice(start - heads.start, stop - heads.start)


@dataclass(frozen=True, eq=False)
class Source(Generic[Bytes]):
    """A sender's pool, with each head in exactly one shard."""

    blocks: int
    shards: list[Shard[Bytes]]


class Memory(ABC, Generic[Own, Foreign]):
    """One rank's shard and, in a group's first rank, the others' too. A block that comes or goes has all heads.

    `read`, `write` and `pull` may run on any thread, beside the model, and are done when they return. They do not wait
    for the model's steps: `mark` says when those have run.
    """

    pull_bytes: ClassVar[int]  # about as much as one `pull` should be given

    def __init__(self, layout: KVLayout, blocks: int, first_head: int) -> None:
        self.blocks = blocks
        token = secrets.token_bytes(16)
        self.place = SharedPool(token=token, blocks=blocks, first_head=first_head, heads=layout.kv_heads)
        self._layers = layout.layers
        self._head_bytes = layout.block_bytes // (layout.layers * layout.kv_heads)  # in one layer
        self._shards: list[Shard[Own]] = []
        self._joined = ExitStack()  # never closed: a group ends as one

    @property
    def own(self) -> Any:
        """This rank's shard, as `Tensors.kv_cache` takes it."""
        return self._shards[0].memory

    @property
    def block_bytes(self) -> int:
        return self._layers * len(self._heads) * self._head_bytes

    def join(self, place: SharedPool) -> None:
        """Takes in another rank's shard. Heads that several ranks hold are read from one and written to all."""
        try:
            shard = Shard(self._heads_of(place), self._joined.enter_context(self._map(place)))
        except OutOfReach as error:
            raise StartupError(f"The first rank cannot reach another rank's KV pool: {error}.") from None
        self._shards.append(shard)
        places = [*(self.place.shards or [self.place]), place]
        self.place = SharedPool(token=self.place.token, blocks=self.blocks, shards=places)

    @contextmanager
    def reach(self, place: SharedPool) -> Iterator[Source[Foreign]]:
        """Opens a sender's pool for `pull`, or raises `OutOfReach`. While open, it outlives even a dead sender."""
        places = {self._heads_of(shard): shard for shard in place.shards or [place]}
        if sorted(head for heads in places for head in heads) != list(self._heads):
            raise OutOfReach("its shards do not add up to the model's heads")
        with ExitStack() as stack:
            shards = [Shard(heads, stack.enter_context(self._open(shard))) for heads, shard in places.items()]
            yield Source(min(shard.blocks for shard in places.values()), shards)

    @abstractmethod
    def mark(self) -> Event | None:
        """Happens when the steps so far have run. None where a step has run as soon as it returns."""

    @abstractmethod
    def copy_block(self, source: int, target: int) -> None:
        """For the engine's thread: after the steps so far, and before the next."""

    @abstractmethod
    def read(self, blocks: Sequence[int]) -> Blocks:
        """A copy."""

    @abstractmethod
    def write(self, blocks: Sequence[int], frames: Iterable[Frame | Blocks]) -> None:
        """One frame for each block."""

    @abstractmethod
    def pull(self, source: Source[Foreign], theirs: Sequence[int], blocks: Sequence[int]) -> None:
        """Copies the source's blocks `theirs` to `blocks`. The caller has checked both."""

    @abstractmethod
    def _map(self, place: SharedPool) -> AbstractContextManager[Own]: ...

    @abstractmethod
    def _open(self, place: SharedPool) -> AbstractContextManager[Foreign]: ...

    @property
    def _heads(self) -> range:
        return range(max(shard.heads.stop for shard in self._shards))

    def _heads_of(self, place: SharedPool) -> range:
        return range(place.first_head, place.first_head + place.heads) if place.heads else self._heads

    def _bytes_of(self, place: SharedPool) -> int:
        return place.blocks * self._layers * len(self._heads_of(place)) * self._head_bytes

    def _distinct_shards(self) -> Iterable[Shard[Own]]:
        return {shard.heads: shard for shard in reversed(self._shards)}.values()


KVMemory = Memory[Any, Any]
