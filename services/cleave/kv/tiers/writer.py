"""Copies a worker's cached blocks to a tier, on a thread of its own. The engine never waits for it.

Blocks are written as they enter the cache, since one that is evicted is overwritten at once. Nothing is held
meanwhile: a block that is evicted before its turn is left out.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from threading import Event, Lock

import numpy as np

from cleave.kv.manager import KVCacheManager
from cleave.kv.pool import CacheListener
from cleave.kv.tiers.base import BlockCopy, Tier

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 3.0  # less than `cleave serve` waits for a worker past its grace period
_QUIET_SECONDS = 60  # between two warnings
_PLACE_NANOSECONDS = 100  # a block counts as used this much earlier than the one before it, and so is evicted first


class TierWriter(CacheListener):
    def __init__(self, kv: KVCacheManager, tier: Tier) -> None:
        self._kv, self._tier = kv, tier
        self._thread = ThreadPoolExecutor(1, f"kv {tier.name} writer")  # which Python waits for as it exits
        self._lock = Lock()
        self._uses: dict[bytes, int] = {}  # that the tier is yet to hear of; only of blocks in the pool
        self.idle = Event()
        self.idle.set()
        self._closed = False
        self._quiet_until = 0.0

    def cached(self, block_hash: bytes, place: int) -> None:
        if place < self._tier.depth:
            self._note({block_hash: time.time_ns()})

    def used(self, hashes: Sequence[bytes]) -> None:
        """Also those that the pool supplied: the start of a prefix must not grow old while its end is added to."""
        self._note(dict(zip(hashes[: self._tier.depth], count(time.time_ns(), -_PLACE_NANOSECONDS))))

    def evicted(self, block_hash: bytes) -> None:
        with self._lock:
            self._uses.pop(block_hash, None)

    def close(self) -> None:
        """Writes what is left, for a few seconds."""
        self.idle.wait(_CLOSING_SECONDS)
        self._closed = True
        self._thread.shutdown(wait=False)

    def _note(self, uses: Mapping[bytes, int]) -> None:
        with self._lock:
            self._uses.update(uses)
            if self.idle.is_set():
                with suppress(RuntimeError):  # Python is exiting
                    self._thread.submit(self._run)
                    self.idle.clear()

    def _run(self) -> None:
        while uses := self._take():
            try:
                self._save(uses)
            except Exception as error:
                if time.monotonic() >= self._quiet_until:
                    self._quiet_until = time.monotonic() + _QUIET_SECONDS
                    log.warning("KV is not being saved to the %s tier: %s", self._tier.name, error)

    def _take(self) -> dict[bytes, int]:
        with self._lock:
            uses, self._uses = self._uses, {}
            if not uses:
                self.idle.set()
            return uses

    def _save(self, uses: Mapping[bytes, int]) -> None:
        lacking, memory = self._tier.touch(uses), self._kv.memory
        for start in range(0, len(lacking), self._tier.batch):
            if self._closed:
                return
            each = {
                block_hash: self._kv.borrow([block_hash]) for block_hash in lacking[start : start + self._tier.batch]
            }
            found = {block_hash: borrowed for block_hash, borrowed in each.items() if borrowed.blocks}
            copies = [BlockCopy(name, uses[name], np.empty(memory.block_bytes, np.uint8)) for name in found]
            memory.read_into([borrowed.blocks[0] for borrowed in found.values()], [copy.data for copy in copies])
            if intact := [copy for copy in copies if found[copy.hash].intact()]:
                self._tier.write(intact)
