"""The one owner of a worker's KV blocks, in a memory laid out by its layers' cache specs. No tensor is touched here.

A block is held once for each sequence that has it, and once for each fetch into it. A sequence lets go in `free`, or
trades a block for its cached twin. A fetch lets go in `unpin`. A block that nobody holds is free, or if it is full
stays cached until its room is needed.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from cleave.kv.eviction import Standing
from cleave.kv.hashes import HashChain
from cleave.kv.memory import KVMemory
from cleave.kv.pool import BlockPool, BorrowedBlocks, CacheListener
from cleave.ops.device import Event
from cleave.v1.cluster_pb2 import Load
from cleave.v1.job_pb2 import Job


class BlockOwner:
    """A sequence as the KV cache knows it."""

    enters_cache = True

    def __init__(self, job: Job, token_ids: list[int]) -> None:
        self.job = job
        self.token_ids = token_ids
        self.work = 0  # prompt tokens that any worker has run through the model for it; written by the scheduler
        # Written by the manager alone:
        self.blocks = array("i")  # its block table
        self.computed = 0  # tokens whose KV is in `blocks`
        self.found = 0  # its leading blocks that this worker had already
        self.duplicates = range(0)  # the places of its blocks that another worker keeps
        self.receiving: PinnedBlocks | None = None
        self.chain: HashChain | None = None


class CachedPrefix(NamedTuple):
    """What a sequence would not have to compute. Good until a block is next allocated."""

    blocks: list[int]  # full ones, to share
    tokens: int
    partial: int | None = None  # the parent's block with the rest of the tokens, to copy


class PinnedBlocks(NamedTuple):
    """Where a fetch may write. It holds these itself, as it may outlive their sequence."""

    owner: BlockOwner
    blocks: list[int]
    first_block: int  # their place in the sequence
    vacated: Event | None  # to wait for first: a step of the blocks' last owner may still be queued


Owner = TypeVar("Owner", bound=BlockOwner)


class KVCacheManager:
    """For the engine's thread. Only `load` and `borrow` may be called from another."""

    def __init__(self, memory: KVMemory, *, prefix_caching: bool) -> None:
        self.total = memory.blocks
        self.memory = memory
        self._size = memory.layout.block_size
        self._prefix_caching = prefix_caching
        self._pool = BlockPool(memory.blocks)

    def load(self) -> Load:
        return Load(blocks_held=self._pool.held, blocks_cached=self._pool.cached, blocks_total=self.total)

    @property
    def lifetime(self) -> float:
        """How long a prefix would stay cached, in seconds."""
        return self._pool.lifetime if self._prefix_caching else 0

    def listen(self, listener: CacheListener) -> None:
        self._pool.listeners.append(listener)

    def borrow(self, hashes: Sequence[bytes]) -> BorrowedBlocks:
        return BorrowedBlocks(self._pool, hashes)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._size)

    def hashes(self, owner: BlockOwner) -> list[bytes]:
        """Of its full blocks, computed or not. Empty for a sequence that stays out of the cache."""
        if not (self._prefix_caching and owner.enters_cache):
            return []
        owner.chain = owner.chain or HashChain(owner.job, self._size)
        owner.chain.extend(owner.token_ids)
        return owner.chain.hashes

    def find_prefix(self, owner: BlockOwner, limit: int, parent: BlockOwner | None) -> CachedPrefix:
        """The longer of the cache's match, of up to `limit` tokens, and all that the parent has computed."""
        cached = self._match(owner, limit)
        if parent is None or parent.computed <= len(cached) * self._size:
            return CachedPrefix(cached, len(cached) * self._size)
        full, rest = divmod(parent.computed, self._size)
        return CachedPrefix(parent.blocks[:full].tolist(), parent.computed, parent.blocks[full] if rest else None)

    def shortfall(self, prefix: CachedPrefix, tokens: int) -> int:
        """How many more blocks `reserve` would need than there are. Negative where some would be left."""
        fresh = self.blocks_for(tokens) - len(prefix.blocks)
        return fresh + self._pool.count_idle(prefix.blocks) - self._pool.available

    def would_free(self, owners: Iterable[Owner], prefix: CachedPrefix) -> Iterator[tuple[Owner, int]]:
        """By how much freeing each, after those before it, would lower the shortfall of a sequence with `prefix`."""
        kept, released = set(prefix.blocks), Counter[int]()
        for owner in owners:
            released.update(owner.blocks)
            yield owner, sum(released[block] == self._pool.owners(block) for block in owner.blocks if block not in kept)

    def reserve(self, owner: BlockOwner, prefix: CachedPrefix, tokens: int) -> None:
        """Gives a sequence without blocks room for `tokens`. The caller has seen to it that there is no shortfall."""
        self._pool.hold(prefix.blocks)
        fresh = self._pool.allocate(self.blocks_for(tokens) - len(prefix.blocks))
        owner.blocks, owner.computed, owner.found = array("i", prefix.blocks + fresh), prefix.tokens, len(prefix.blocks)
        if prefix.partial is not None:
            self.memory.copy_block(prefix.partial, fresh[0])

    def grow(self, owner: BlockOwner, tokens: int, leaving: int = 0) -> int:
        """Adds blocks towards `tokens` while more than `leaving` are available. Gives the tokens that now fit."""
        while len(owner.blocks) * self._size < tokens and self._pool.available > leaving:
            owner.blocks.extend(self._pool.allocate(1))
        return len(owner.blocks) * self._size

    def catch_up(self, owner: BlockOwner, limit: int, beyond: int) -> bool:
        """Takes the blocks that others have cached since, up to `limit` tokens, if that gets it past `beyond`."""
        cached, first = self._match(owner, limit), owner.computed // self._size
        if (stop := first + len(cached)) * self._size <= beyond:
            return False
        self._pool.hold(cached)
        self._pool.release(owner.blocks[first:stop])
        owner.blocks[first:stop], owner.computed = array("i", cached), stop * self._size
        return True

    def commit(self, owner: BlockOwner, computed: int) -> None:
        """Caches the blocks that `computed` tokens fill. Their steps must have run, not just been queued."""
        filled = range(owner.computed // self._size, computed // self._size)
        owner.computed = computed
        if filled and (hashes := self.hashes(owner)):
            for index in filled:
                owner.blocks[index] = self._pool.publish(owner.blocks[index], hashes[index], index)
            if (last := len(owner.job.token_ids) // self._size - 1) in filled:
                for listener in self._pool.listeners:
                    listener.prompt_ended(hashes[last])

    def free(self, owner: BlockOwner) -> None:
        """At once, even with a step in flight: whatever writes to the blocks next comes after that on the device."""
        first, stop = owner.duplicates.start, owner.duplicates.stop
        standing: Standing = "reused" if 2 * owner.work <= len(owner.job.token_ids) else "ordinary"
        self._pool.release(owner.blocks[stop:], standing)
        self._pool.release(owner.blocks[first:stop], "duplicate")
        self._pool.release(owner.blocks[:first], standing)
        if owner.chain is not None and (full := owner.chain.hashes[: owner.computed // self._size]):
            for listener in self._pool.listeners:
                listener.used(full)
        owner.blocks, owner.computed, owner.receiving, owner.duplicates = array("i"), 0, None, range(0)

    def sendable(self, owner: BlockOwner, *, whole: bool) -> list[int]:
        """Its blocks that nothing will write to again: the full ones, or all once the `whole` of it is computed."""
        return owner.blocks[: None if whole else owner.computed // self._size].tolist()

    def choose_keeper(self, owner: BlockOwner, first_sent: int, receivers_lifetime: float) -> range:
        """A sent prompt is kept where it lasts longer. Gives the receiver's duplicates: none, if these are.

        What both workers had already, such as a system prompt, is in demand and stays with both.
        """
        copied = range(min(owner.found, first_sent), len(owner.token_ids) // self._size)
        if self.lifetime > receivers_lifetime:
            return copied
        owner.duplicates = copied
        return range(0)

    def kept_elsewhere(self, owner: BlockOwner, duplicates: range) -> None:
        """Takes what the sender's `choose_keeper` gave."""
        owner.duplicates = duplicates

    def pin(self, owner: BlockOwner, count: int) -> PinnedBlocks:
        """For a fetch of its next `count` blocks. The sequence neither runs nor is preempted until `unpin`."""
        first = owner.computed // self._size
        self._pool.hold(blocks := owner.blocks[first : first + count].tolist())
        owner.receiving = PinnedBlocks(owner, blocks, first, self.memory.mark())
        return owner.receiving

    def unpin(self, pinned: PinnedBlocks, filled: int) -> None:
        """Once nothing writes to the blocks any more. The leading `filled` count, up to the sequence's last token."""
        self._pool.release(pinned.blocks)
        if (owner := pinned.owner).receiving is pinned:
            owner.receiving = None
            # What a failed fetch copied is not trusted, and it may have overwritten the start of a forked block.
            self.commit(owner, min((pinned.first_block + filled) * self._size, len(owner.token_ids) - 1))

    def _match(self, owner: BlockOwner, limit: int) -> list[int]:
        """The cached blocks that carry on from the sequence's last full one."""
        hashes, wanted = self.hashes(owner), range(owner.computed // self._size, limit // self._size)
        return self._pool.match(hashes[index] for index in wanted) if hashes else []
