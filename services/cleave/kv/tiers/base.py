"""What a tier does: it keeps copies of whole blocks by their hashes, and is a block source for them."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from threading import Lock
from typing import NamedTuple

from cleave.kv.manager import PinnedBlocks
from cleave.kv.memory import Blocks, KVMemory
from cleave.kv.sources.base import BlockSource, Fetched, MissingKV

KEPT_SHARE = 0.9  # a full tier evicts down to this, so that it seldom has to rank its blocks
_BATCH_BYTES = 8 << 20
_READERS = 4
_STALL_SECONDS = 2.0


class BlockCopy(NamedTuple):
    hash: bytes
    used: int  # nanoseconds since the epoch; the lowest is evicted first
    data: Blocks  # one block with all heads, which nothing writes to again


@dataclass
class _Fill:
    """A fetch, as its thread and the event loop share it."""

    lock: Lock = field(default_factory=Lock)  # held while the pool is written to, and never while the tier is read
    ended: bool = False
    blocks: int = 0


class Tier(BlockSource):
    """`touch` and `write` are for one thread, and `read` for any. None of them is called on the engine's."""

    def __init__(self, memory: KVMemory, capacity: int) -> None:
        """It has room for `capacity` blocks."""
        super().__init__()
        self.depth = max(1, int(capacity * KEPT_SHARE))  # a sequence's later blocks would only evict its first ones
        self.batch = max(1, min(_BATCH_BYTES // memory.block_bytes, capacity - self.depth))
        self._memory = memory
        self._readers = ThreadPoolExecutor(_READERS, f"kv {self.name} reader")
        self._last_read = 0.0
        self._stalled_after: float | None = None  # it is not asked until a later read has returned

    @abstractmethod
    def touch(self, uses: Mapping[bytes, int]) -> list[bytes]:
        """Notes when the blocks of these hashes were used. Gives those that it lacks."""

    @abstractmethod
    def write(self, copies: Sequence[BlockCopy]) -> None:
        """Up to `batch` blocks, for which older ones make room. Raises OSError."""

    @abstractmethod
    def read(self, hashes: Sequence[bytes]) -> Generator[Blocks, None, None]:
        """The leading ones that it has."""

    def offer(self, missing: MissingKV) -> int:
        return 0 if self._stalled_after == self._last_read else len(missing.blocks)

    async def fetch(self, missing: MissingKV, pinned: PinnedBlocks) -> Fetched:
        """A read cannot be interrupted, so one that hangs is left behind, without the right to write to the pool."""
        hashes, fill = missing.hashes[pinned.first_block : pinned.first_block + len(pinned.blocks)], _Fill()
        filling = asyncio.wrap_future(self._readers.submit(self._fill, fill, hashes, pinned))
        try:
            while not filling.done():
                seen = self._last_read
                await asyncio.wait([filling], timeout=_STALL_SECONDS)
                if not filling.done() and seen == self._last_read:
                    self._stalled_after = seen
                    raise TimeoutError(f"nothing has been read for {_STALL_SECONDS:g} s")
            filling.result()
        finally:
            with fill.lock:
                fill.ended = True
        return Fetched(fill.blocks)

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)

    def _fill(self, fill: _Fill, hashes: Sequence[bytes], pinned: PinnedBlocks) -> None:
        try:
            with closing(self.read(hashes)) as blocks:
                while not fill.ended and (found := list(islice(blocks, self.batch))):
                    self._last_read = time.monotonic()
                    if pinned.vacated is not None:
                        pinned.vacated.wait()
                    with fill.lock:
                        if not fill.ended:
                            self._memory.write(pinned.blocks[fill.blocks : fill.blocks + len(found)], found)
                            fill.blocks += len(found)
        finally:
            self._last_read = time.monotonic()
