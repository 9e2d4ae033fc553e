"""Decides which sequences hold blocks and which tokens run in each step. No tensor is touched here.

Nothing deadlocks, because the pool fits any one sequence and the first in rank may preempt all the others.
A step may be scheduled while the last is still flying; a sequence that loses its blocks loses its share of that too.
"""

from array import array
from bisect import bisect_left, insort
from collections.abc import Callable

from cleave.engine.sequence import Chunk, Sequence
from cleave.kv.hashes import HashChain
from cleave.kv.pool import BlockPool
from cleave.settings import Settings


def _rank(sequence: Sequence) -> tuple[int, int]:
    return sequence.rank


class Scheduler:
    def __init__(self, settings: Settings, pool: BlockPool, copy_block: Callable[[int, int], None]) -> None:
        self.pool = pool
        self.waiting: list[Sequence] = []  # by rank
        self.running: list[Sequence] = []  # by rank
        self.preemptions = 0
        self.guesses_among = settings.speculative_tokens  # a step with more sequences makes none
        self._settings = settings
        self._size = settings.block_size
        self._copy_block = copy_block
        self._chains: dict[Sequence, HashChain] = {}

    def add(self, sequence: Sequence) -> None:
        if self._settings.enable_prefix_caching and sequence.enters_cache:
            self._chains[sequence] = HashChain(sequence.job, self._size)
        insort(self.waiting, sequence, key=_rank)

    def remove(self, sequence: Sequence) -> None:
        """Takes back its blocks. Does nothing to a sequence that is not here."""
        self._chains.pop(sequence, None)
        self._unqueue(sequence)

    def admit(self) -> list[Sequence]:
        """Reserves whole prompts while there is room. Gives the sequences that were admitted or found more cached."""
        moved = [sequence for sequence in self.running if self._catch_up(sequence)]
        index, active = 0, self._active()
        while index < len(self.waiting) and active < self._settings.max_num_seqs:
            sequence = self.waiting[index]
            if sequence.origin is not None and sequence.origin.remaining:
                index += 1
            # A block to spare for each active sequence, or a newcomer's first step would preempt it.
            elif self._reserve(sequence, spare=active):
                insort(self.running, self.waiting.pop(index), key=_rank)
                moved.append(sequence)
                active += sequence.remaining > 0
            elif (victim := self._victim()) and victim.rank > sequence.rank:
                self._preempt(victim)
                active = self._active()
            else:
                break
        return [sequence for sequence in moved if sequence.admitted]

    def schedule(self) -> list[Chunk]:
        """The next step: a token for each sequence that is generating, then pieces of prompts, then guesses."""
        budget = self._settings.max_num_batched_tokens
        ready = [s for s in list(self.running) if s.admitted and s.due and s.runnable and self._grow(s)]
        chunks = [s.chunk(1) for s in ready if s.due == 1][:budget]
        prompts = self._share([s for s in ready if s.due > 1], budget - len(chunks))
        if len(chunks) + len(prompts) > self.guesses_among:
            return chunks + prompts
        # Rows are cheap only while a step has so few that reading the weights is most of its time.
        budget = min(budget, 1 + self._settings.speculative_tokens)
        budget -= len(chunks) + sum(len(chunk.token_ids) for chunk in prompts)
        for chunk in chunks:
            if budget > 0:
                budget -= self._guess(chunk, budget)
        return chunks + prompts

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Notes that the KV of its first `computed` tokens is in its blocks, and caches those that are now full."""
        filled = range(sequence.computed // self._size, computed // self._size)
        sequence.computed = computed
        if filled and (chain := self._chains.get(sequence)):
            chain.extend(sequence.token_ids)
            for index in filled:
                sequence.blocks[index] = self.pool.publish(sequence.blocks[index], chain.hashes[index])

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._size)

    def _active(self) -> int:
        return sum(sequence.remaining > 0 for sequence in self.running)

    def _cached(self, sequence: Sequence) -> list[int]:
        """The cached blocks that carry on from the sequence's last full one."""
        if (chain := self._chains.get(sequence)) is None:
            return []
        chain.extend(sequence.token_ids)
        wanted = range(sequence.computed // self._size, sequence.reusable // self._size)
        return self.pool.match(chain.hashes[index] for index in wanted)

    def _reserve(self, sequence: Sequence, spare: int) -> bool:
        shared, origin = self._cached(sequence), sequence.origin
        computed = len(shared) * self._size
        if origin is not None and origin.computed > computed:
            shared, computed = origin.blocks[: origin.computed // self._size].tolist(), origin.computed
        fresh = self.blocks_for(sequence.target) - len(shared)
        if fresh + spare + self.pool.count_idle(shared) > self.pool.available:
            return False
        self.pool.hold(shared)
        sequence.blocks = array("i", shared + self.pool.allocate(fresh))
        sequence.computed, sequence.admitted = computed, True
        if origin is not None and computed % self._size:
            self._copy_block(origin.blocks[len(shared)], sequence.blocks[len(shared)])
        return True

    def _catch_up(self, sequence: Sequence) -> bool:
        """Takes blocks that others have cached since it was admitted: prompts that arrive together share work too."""
        if sequence.remaining < 2 or not sequence.runnable or not (cached := self._cached(sequence)):
            return False
        first = sequence.computed // self._size
        if sequence.flying is not None and sequence.flying.stop >= (first + len(cached)) * self._size:
            return False
        self.pool.hold(cached)
        self.pool.release(sequence.blocks[first : first + len(cached)])
        sequence.blocks[first : first + len(cached)] = array("i", cached)
        sequence.computed, sequence.flying = (first + len(cached)) * self._size, None
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Finds a block for its newest token, at the cost of those behind it."""
        flying = sequence.flying
        length = sequence.target + (flying is not None and flying.drawing is not None)
        while len(sequence.blocks) * self._size < length:
            if self.pool.available:
                sequence.blocks.extend(self.pool.allocate(1))
                continue
            if flying is not None:
                return False  # the token that is being drawn may be its last
            victim = self._victim()
            if victim is None or (victim is sequence and self.running[-1] is not sequence):
                return False  # those behind it are pinned, and will not stay so
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _share(self, prompts: list[Sequence], budget: int) -> list[Chunk]:
        """Shortest first, so that none waits behind a long one; the first in rank is sure of a quarter."""
        if not prompts:
            return []
        counts = {prompts[0]: min(prompts[0].due, -(-budget // 4))}
        budget -= counts[prompts[0]]
        for sequence in sorted(prompts, key=lambda s: (s.rank[0], s.due)):
            had = counts.get(sequence, 0)
            counts[sequence] = min(sequence.due, had + budget)
            budget -= counts[sequence] - had
        return [s.chunk(n) for s, n in counts.items() if n]

    def _guess(self, chunk: Chunk, budget: int) -> int:
        """Lengthens the chunk by the sequence's guesses, in room that nobody else needs."""
        sequence = chunk.sequence
        spare = max(0, self.pool.available - len(self.running))
        guesses = sequence.propose(min(budget, (len(sequence.blocks) + spare) * self._size - chunk.stop))
        if guesses:
            chunk.token_ids += guesses
            sequence.blocks.extend(self.pool.allocate(max(0, self.blocks_for(chunk.stop) - len(sequence.blocks))))
        return len(guesses)

    def _victim(self) -> Sequence | None:
        return next((sequence for sequence in reversed(self.running) if not sequence.pinned), None)

    def _preempt(self, sequence: Sequence) -> None:
        self._unqueue(sequence)
        insort(self.waiting, sequence, key=_rank)
        sequence.preempted = True
        self.preemptions += 1

    def _unqueue(self, sequence: Sequence) -> None:
        queue = self.running if sequence.admitted else self.waiting
        index = bisect_left(queue, sequence.rank, key=_rank)
        if index < len(queue) and queue[index] is sequence:
            del queue[index]
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.flying, sequence.admitted = array("i"), 0, None, False
