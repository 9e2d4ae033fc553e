"""Who holds each KV block, and which idle blocks still hold a prefix. No tensor is touched here."""

from collections import deque
from collections.abc import Iterable, Reversible, Sequence

from cleave.kv.eviction import IdleBlocks, Standing


class CacheListener:
    """Hears what a worker's prefix cache holds. It is called on the engine's thread, so it must not wait."""

    def cached(self, block_hash: bytes, place: int) -> None:
        """A block has entered the cache, and its step has run. `place` counts blocks from its sequence's start."""

    def prompt_ended(self, block_hash: bytes) -> None:
        """This cached block is the last full one of a prompt."""

    def evicted(self, block_hash: bytes) -> None:
        """It has left, and may be written to at once."""

    def used(self, hashes: Sequence[bytes]) -> None:
        """These are all the cached blocks of a sequence that has used them, from its start."""


class BlockPool:
    """A block is free, held by one or more owners, or idle in the cache until its room is needed."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.listeners: list[CacheListener] = []
        self.evictions = [0] * total  # of each block so far
        self._owners = [0] * total
        self._free = list(reversed(range(total)))  # a stack: pages that were touched before are used first
        self._idle = IdleBlocks()
        self._given: deque[int] = deque(maxlen=total)  # to other workers, and not yet among the duplicates
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + self.cached

    @property
    def held(self) -> int:
        return self.total - self.available

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def lifetime(self) -> float:
        return self._idle.lifetime(self.available)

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
        return sum(not self._owners[block] for block in blocks)

    def allocate(self, count: int) -> list[int]:
        """Holds `count` blocks to write to. The caller has checked `available`."""
        self._take_given()
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self.hold(blocks)
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        self._take_given()
        for block in blocks:
            if not self._owners[block] and block in self._hashes:
                self._idle.remove(block)
            self._owners[block] += 1

    def release(self, blocks: Reversible[int], standing: Standing = "ordinary") -> None:
        self._take_given()
        idle: list[int] = []
        # Backwards, so that a prefix is evicted from its end and what is left of it still matches.
        for block in reversed(blocks):
            self._owners[block] -= 1
            if not self._owners[block]:
                (idle if block in self._hashes else self._free).append(block)
        self._idle.add(idle, standing)

    def give(self, blocks: Reversible[int]) -> None:
        """From any thread: another worker has copied these, so those that are idle become duplicates."""
        self._given.extend(reversed(blocks))

    def publish(self, block: int, block_hash: bytes, place: int) -> int:
        """Enters a full block in the cache. Where its twin is there already, the owner gets that in exchange."""
        known = self._by_hash.setdefault(block_hash, block)
        self._hashes[known] = block_hash
        if known != block:
            self.hold([known])
            self.release([block])
        else:
            for listener in self.listeners:
                listener.cached(block_hash, place)
        return known

    def _take_given(self) -> None:
        while self._given:
            if not self._owners[block := self._given.popleft()] and block in self._hashes:
                self._idle.remove(block)
                self._idle.add([block], "duplicate")

    def _evict(self) -> int:
        block = self._idle.pop()
        del self._by_hash[block_hash := self._hashes.pop(block)]
        self.evictions[block] += 1  # after that, for `BorrowedBlocks`
        for listener in self.listeners:
            listener.evicted(block_hash)
        return block


class BorrowedBlocks:
    """The cached blocks of some leading hashes, for any thread to read without waiting for a step.

    Nothing is held, so a slow or frozen reader keeps no block from a sequence. A cached block never changes until it is
    evicted. So read `blocks`, and then trust only as many as are `intact`.
    """

    def __init__(self, pool: BlockPool, hashes: Sequence[bytes]) -> None:
        self._pool = pool
        found = pool.match(hashes)
        self._evictions = [pool.evictions[block] for block in found]
        self.blocks = found[: _agreeing(found, pool.match(hashes))]  # one may have left before it was counted

    def intact(self) -> int:
        """How many of the leading blocks have stayed in the cache all along."""
        return _agreeing(self._evictions, [self._pool.evictions[block] for block in self.blocks])

    def give(self) -> int:
        """As `intact`, for a reader that is another worker and will keep them. They are then the first to go here."""
        self._pool.give(self.blocks[: (count := self.intact())])
        return count


def _agreeing(some: list[int], others: list[int]) -> int:
    pairs = enumerate(zip(some, others, strict=False))
    return next((place for place, (one, other) in pairs if one != other), min(len(some), len(others)))
