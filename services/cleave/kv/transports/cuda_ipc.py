"""Maps the pool of a sender on this GPU or a peer. One kernel for each pair of shards gathers the blocks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import product

import numpy as np

from cleave.kv.gpu import GpuMemory
from cleave.kv.memory import Shard
from cleave.kv.transports.base import DirectTransport
from cleave.ops.device import Buffer, Launch
from cleave.ops.gpu.kv import Strided, move_blocks
from cleave.v1.prefill_pb2 import SharedPool

_MOVES = 4096  # blocks in one launch


class CudaIpc(DirectTransport[GpuMemory, Buffer]):
    name = "CUDA IPC"
    handle_bytes = 1 << 30

    def __init__(self, memory: GpuMemory) -> None:
        super().__init__(memory)
        self._moves = memory.device.allocate(_MOVES * 8)  # int32 [blocks, source and target]
        memory.mark().wait()  # the main stream may still use memory that has just been allocated again
        memory.device.prepare(self._launches(memory.shards[:1], 1))

    def _open_shard(self, place: SharedPool) -> AbstractContextManager[Buffer]:
        return self.memory.map(place)

    def _pull(self, shards: list[Shard[Buffer]], theirs: Sequence[int], blocks: Sequence[int]) -> None:
        self.gather(shards, theirs, blocks)

    def gather(self, shards: list[Shard[Buffer]], theirs: Sequence[int], blocks: Sequence[int]) -> None:
        """From any memory that this GPU can address."""
        pairs = np.array([theirs, blocks], np.int32).T
        for first in range(0, len(pairs), _MOVES):
            some = pairs[first : first + _MOVES]
            with self.memory.copying(some.nbytes) as (stream, staged):
                staged.view(np.int32)[:] = some.ravel()
                stream.copy(self._moves.part(0, staged.size), staged)
                for launch in self._launches(shards, len(some)):
                    stream.launch(launch)

    def _launches(self, shards: list[Shard[Buffer]], count: int) -> list[Launch]:
        launches, layout = [], self.memory.layout
        for theirs, mine in product(shards, self.memory.shards):
            here, there = mine.overlap(theirs.heads)
            if size := (here.stop - here.start) * layout.head_bytes:
                target, source = self._strided(mine, here.start), self._strided(theirs, there.start)
                launches.append(move_blocks(target, source, self._moves, count, layout.layers, size))
        return launches

    def _strided(self, shard: Shard[Buffer], head: int) -> Strided:
        size = self.memory.layout.head_bytes
        return Strided(shard.memory.part(head * size), len(shard.heads) * size)
