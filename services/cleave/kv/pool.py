"""Who holds each KV block, and which idle blocks still hold a prefix. No tensor is touched here."""

from collections import OrderedDict
from collections.abc import Iterable, Reversible


class BlockPool:
    """A block is free, held by one or more owners, or idle in the cache until its room is needed."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._owners = [0] * total
        self._free = list(reversed(range(total)))  # a stack: pages that were touched before are used first
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def held(self) -> int:
        return self.total - self.available

    @property
    def cached(self) -> int:
        return len(self._idle)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the leading hashes that are known."""
        blocks = []
        for block_hash in hashes:
            if (block := self._by_hash.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def owners(self, block: int) -> int:
        return self._owners[block]

    def count_idle(self, blocks: Iterable[int]) -> int:
        """By how much holding these would lower `available`."""
        return sum(block in self._idle for block in blocks)

    def allocate(self, count: int) -> list[int]:
        """Holds `count` blocks to write to. The caller has checked `available`."""
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self.hold(blocks)
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._owners[block] += 1
            self._idle.pop(block, None)

    def release(self, blocks: Reversible[int]) -> None:
        # Backwards, so that a prefix is evicted from its end and what is left of it still matches.
        for block in reversed(blocks):
            self._owners[block] -= 1
            if self._owners[block]:
                continue
            if block in self._hashes:
                self._idle[block] = None
            else:
                self._free.append(block)

    def publish(self, block: int, block_hash: bytes) -> int:
        """Enters a full block in the cache. Where its twin is there already, the owner gets that in exchange."""
        known = self._by_hash.setdefault(block_hash, block)
        self._hashes[known] = block_hash
        if known != block:
            self.hold([known])
            self.release([block])
        return known

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._by_hash[self._hashes.pop(block)]
        return block
