"""Keeps KV in the host's memory, below a GPU's pool. Memory is taken as blocks come."""

from collections.abc import Generator, Mapping, Sequence
from itertools import takewhile

import numpy as np

from cleave.kv.memory import Blocks, KVMemory
from cleave.kv.sources.base import MissingKV
from cleave.kv.tiers.base import BlockCopy, Tier


class HostTier(Tier):
    name = "host"

    def __init__(self, memory: KVMemory, limit: int) -> None:
        self._capacity = limit // memory.block_bytes
        super().__init__(memory, self._capacity)
        self._data: dict[bytes, Blocks] = {}
        self._used: dict[bytes, int] = {}

    def offer(self, missing: MissingKV) -> int:
        hashes = missing.hashes[missing.blocks.start : missing.blocks.stop]
        return len(list(takewhile(self._data.__contains__, hashes)))

    def touch(self, uses: Mapping[bytes, int]) -> list[bytes]:
        self._used.update({block_hash: used for block_hash, used in uses.items() if block_hash in self._data})
        return [block_hash for block_hash in uses if block_hash not in self._data]

    def write(self, copies: Sequence[BlockCopy]) -> None:
        if len(self._data) + len(copies) > self._capacity:
            kept = min(self.depth, self._capacity - len(copies))
            hashes, times = list(self._used), np.fromiter(self._used.values(), np.int64)
            # `sorted` would keep the interpreter from the engine meanwhile.
            for oldest in np.argsort(times)[: len(hashes) - kept]:
                del self._data[hashes[oldest]], self._used[hashes[oldest]]
        for copy in copies:
            self._data[copy.hash], self._used[copy.hash] = copy.data, copy.used

    def read(self, hashes: Sequence[bytes]) -> Generator[Blocks, None, None]:
        for block_hash in hashes:
            if (data := self._data.get(block_hash)) is None:
                return
            yield data
