"""Reads the memory file of a sender of the same user on the same host."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np

from cleave.kv.host import HostMemory
from cleave.kv.memory import Shard
from cleave.kv.transports.base import DirectTransport, TransferError
from cleave.v1.prefill_pb2 import SharedPool


class SharedMemory(DirectTransport[HostMemory, int]):
    name = "shared memory"
    handle_bytes = 16 << 20

    def _open_shard(self, place: SharedPool) -> AbstractContextManager[int]:
        return self.memory.open_file(place, os.O_RDONLY)

    def _pull(self, shards: list[Shard[int]], theirs: Sequence[int], blocks: Sequence[int]) -> None:
        memory = self.memory
        for shard in shards:
            size = memory.layout.shard_bytes(len(shard.heads))
            alike = [mine.heads for mine in memory.shards] == [shard.heads]
            scratch = np.empty(size, np.uint8)
            for their, block in zip(theirs, blocks, strict=True):
                # A read, where a mapping would fault if the file were cut short.
                if os.preadv(shard.memory, [(memory.own[block] if alike else scratch).data], their * size) != size:
                    raise TransferError("the pool cannot be read, as it has shrunk")
                if not alike:
                    memory.write_heads(block, shard.heads, scratch)
