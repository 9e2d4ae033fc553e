"""The bytes of a KV pool, wherever they lie: on the host or a GPU, in one piece or in a group's shards of heads."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from cleave.errors import StartupError
from cleave.ops.base import KVLayout
from cleave.ops.device import Event
from cleave.v1.prefill_pb2 import SharedPool

Blocks = NDArray[np.uint8]  # [blocks, block bytes]
Frame = bytes | memoryview
Bytes = TypeVar("Bytes")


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


class Memory(ABC, Generic[Bytes]):
    """One rank's shard and, in a group's first rank, the others' too. A block that comes or goes has all heads.

    `read` and `write` may run on any thread, beside the model, and are done when they return. They do not wait for
    the model's steps: `mark` says when those have run.
    """

    def __init__(self, layout: KVLayout, blocks: int, first_head: int) -> None:
        self.layout = layout  # of this rank's heads
        self.blocks = blocks
        token = secrets.token_bytes(16)
        self.place = SharedPool(token=token, blocks=blocks, first_head=first_head, heads=layout.kv_heads)
        self.shards: list[Shard[Bytes]] = []
        self._joined = ExitStack()  # never closed: a group ends as one

    @property
    def own(self) -> Any:
        """This rank's shard, as `Tensors.kv_cache` takes it."""
        return self.shards[0].memory

    @property
    def heads(self) -> range:
        return range(max(shard.heads.stop for shard in self.shards))

    @property
    def block_bytes(self) -> int:
        return self.layout.shard_bytes(len(self.heads))

    def heads_of(self, place: SharedPool) -> range:
        return range(place.first_head, place.first_head + place.heads) if place.heads else self.heads

    def bytes_of(self, place: SharedPool) -> int:
        return place.blocks * self.layout.shard_bytes(len(self.heads_of(place)))

    def join(self, place: SharedPool) -> None:
        """Takes in another rank's shard. Heads that several ranks hold are read from one and written to all."""
        try:
            self.shards.append(Shard(self.heads_of(place), self._joined.enter_context(self.map(place))))
        except OutOfReach as error:
            raise StartupError(f"The first rank cannot reach another rank's KV pool: {error}.") from None
        places = [*(self.place.shards or [self.place]), place]
        self.place = SharedPool(token=self.place.token, blocks=self.blocks, shards=places)

    @abstractmethod
    def map(self, place: SharedPool) -> AbstractContextManager[Bytes]:
        """Another process's shard. Raises `OutOfReach`."""

    def mark(self) -> Event | None:
        """Happens when the steps so far have run. None where a step has run as soon as it returns."""
        return None

    @abstractmethod
    def copy_block(self, source: int, target: int) -> None:
        """For the engine's thread: after the steps so far, and before the next."""

    def read(self, blocks: Sequence[int]) -> Blocks:
        """A copy."""
        self.read_into(blocks, whole := np.empty((len(blocks), self.block_bytes), np.uint8))
        return whole

    @abstractmethod
    def read_into(self, blocks: Sequence[int], rows: Iterable[Blocks]) -> None:
        """One row for each block."""

    @abstractmethod
    def write(self, blocks: Sequence[int], frames: Iterable[Frame | Blocks]) -> None:
        """One frame for each block."""

    def _distinct_shards(self) -> Iterable[Shard[Bytes]]:
        return {shard.heads: shard for shard in reversed(self.shards)}.values()


KVMemory = Memory[Any]
