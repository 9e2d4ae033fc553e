"""A rank's shard of a model. Every linear layer is column-parallel, split by its outputs, so sums stay whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave.checkpoint.split import heads_of
from cleave.errors import StartupError

# Reads some rows of one tensor.
ReadRows = Callable[[range], NDArray[Any]]


@dataclass(frozen=True)
class OutputShard:
    """Some of a layer's outputs. Those past its end are zeros, which make the ranks' shards equally wide."""

    outputs: int
    rows: range


@dataclass(frozen=True)
class Sharding:
    rank: int = 0
    size: int = 1
    expert_parallel: bool = False

    def shard(self, outputs: int) -> OutputShard:
        width = -(-outputs // self.size)
        return OutputShard(outputs, range(self.rank * width, (self.rank + 1) * width))

    def heads(self, heads: int) -> range:
        return heads_of(heads, self.rank, self.size)

    def head_shard(self, heads: int, head_size: int) -> OutputShard:
        own = self.heads(heads)
        return OutputShard(heads * head_size, range(own.start * head_size, own.stop * head_size))

    def experts(self, count: int) -> range | None:
        """The experts that this rank holds whole, or None if it holds a shard of each."""
        if self.size == 1 or not self.expert_parallel:
            return None
        if count < self.size:
            raise StartupError(f"--enable-expert-parallel cannot deal {count} experts out to {self.size} ranks.")
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def label(self, name: str) -> str:
        """What this rank's shard of a weight is cached under."""
        return name if self.size == 1 else f"{name} {self.rank}/{self.size}"


def read_shards(tensors: Sequence[ReadRows], shards: Sequence[OutputShard]) -> NDArray[Any]:
    """The shards end to end. Each layer has a tensor of its own, or else one tensor holds them all."""
    pieces, first = [], 0
    for index, shard in enumerate(shards):
        read, offset = (tensors[index], 0) if len(tensors) > 1 else (tensors[0], first)
        start, stop = (offset + min(row, shard.outputs) for row in (shard.rows.start, shard.rows.stop))
        pieces.append(piece := read(range(start, stop)))
        if lacking := len(shard.rows) - len(piece):
            pieces.append(np.zeros((lacking, *piece.shape[1:]), piece.dtype))
        first += shard.outputs
    return np.ascontiguousarray(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))
