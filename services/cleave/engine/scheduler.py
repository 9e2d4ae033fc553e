"""Decides which sequences hold blocks and which tokens run in each step. No tensor is touched here.

Nothing deadlocks, because the pool fits any one sequence and one that grows may preempt all the others.
A step may be scheduled while the last is still flying; a sequence that loses its blocks loses its share of that too.
"""

from array import array
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable

from cleave.engine.fairness import CONSIDERED, Holdings, Turns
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
        self._turns = Turns()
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
        slots = self._settings.max_num_seqs
        if not self.waiting or (active := self._active()) >= slots:
            return moved
        holdings, stuck = Holdings(self.running), list[Sequence]()
        for sequence in sorted(self.waiting[:CONSIDERED], key=holdings.admission_order):
            if active >= slots:
                break
            if sequence.origin is None:
                if sequence.pinned and active + holdings.headroom(sequence, slots) >= slots:
                    continue
                if not all(self._may_pass(sequence, other) for other in stuck):
                    continue
            elif sequence.origin.remaining:
                continue
            preemptions = self.preemptions
            headroom = 0 if sequence.origin else holdings.headroom(sequence, self.pool.total)
            if not self._reserve(sequence, active, headroom):
                stuck.append(sequence)
                continue
            self.waiting.remove(sequence)
            insort(self.running, sequence, key=_rank)
            moved.append(sequence)
            if self.preemptions > preemptions:
                holdings, active = Holdings(self.running), self._active()
            else:
                holdings.count(sequence)
                active += sequence.remaining > 0
            for other in stuck:
                other.overtaken += 0 if holdings.runs(other.request) else sequence.target
        return [sequence for sequence in moved if sequence.admitted]

    def schedule(self) -> list[Chunk]:
        """The next step: a token for each sequence that is generating, then pieces of prompts, then guesses."""
        budget = self._settings.max_num_batched_tokens
        ready = [s for s in list(self.running) if s.admitted and s.due and s.runnable and self._grow(s)]
        ready = [s for s in ready if s.admitted]  # one that grew later may have preempted it
        if sum(s.due == 1 for s in ready) >= budget:
            return self._share(ready, budget)
        chunks = [s.chunk(1) for s in ready if s.due == 1]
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

    def _reserve(self, sequence: Sequence, active: int, headroom: int) -> bool:
        shared, origin = self._cached(sequence), sequence.origin
        computed = len(shared) * self._size
        if origin is not None and origin.computed > computed:
            shared, computed = origin.blocks[: origin.computed // self._size].tolist(), origin.computed
        fresh = self.blocks_for(sequence.target) - len(shared)
        # A block to spare for each active sequence, or a newcomer's first step would preempt it.
        lacking = fresh + active + headroom + self.pool.count_idle(shared) - self.pool.available
        if (victims := self._victims(sequence, lacking, set(shared), active) if lacking > 0 else []) is None:
            return False
        self.pool.hold(shared)
        for victim in victims:
            self._preempt(victim)
        sequence.blocks = array("i", shared + self.pool.allocate(fresh))
        sequence.computed, sequence.admitted, sequence.overtaken = computed, True, 0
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
            order = Holdings(self.running).preemption_order
            victim = max((other for other in self.running if not other.pinned), key=order, default=None)
            if victim is None or (victim is sequence and max(self.running, key=order) is not sequence):
                return False  # those behind it are pinned, and will not stay so
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _share(self, prompts: list[Sequence], budget: int) -> list[Chunk]:
        return [sequence.chunk(count) for sequence, count in self._turns.divide(prompts, budget).items()]

    def _guess(self, chunk: Chunk, budget: int) -> int:
        """Lengthens the chunk by the sequence's guesses, in room that nobody else needs."""
        sequence = chunk.sequence
        spare = max(0, self.pool.available - len(self.running))
        guesses = sequence.propose(min(budget, (len(sequence.blocks) + spare) * self._size - chunk.stop))
        if guesses:
            chunk.token_ids += guesses
            sequence.blocks.extend(self.pool.allocate(max(0, self.blocks_for(chunk.stop) - len(sequence.blocks))))
        return len(guesses)

    def _may_pass(self, sequence: Sequence, stuck: Sequence) -> bool:
        """A smaller prompt goes past one that does not fit, until as many tokens as that has have gone past."""
        if sequence.request == stuck.request or (sequence.caller == stuck.caller and sequence.rank[0] > stuck.rank[0]):
            return False
        return sequence.target < stuck.target and stuck.overtaken < stuck.target

    def _victims(self, taker: Sequence, lacking: int, kept: set[int], active: int) -> list[Sequence] | None:
        """Whose preemption frees `lacking` blocks besides `kept`. None if nobody's does, and so nobody gives way."""
        others = [other for other in self.running if other is not taker.origin]
        if active:
            candidates = Holdings(self.running).victims(taker, self.blocks_for(taker.target), others)
        else:  # only prompts that wait for their forks hold blocks, and none would end by itself
            candidates = (other for other in reversed(others) if not other.pinned and other.rank[1] > taker.rank[1])
        victims, released = [], Counter[int]()
        for victim in candidates:
            victims.append(victim)
            released.update(victim.blocks)
            lacking -= sum(released[block] == self.pool.owners(block) and block not in kept for block in victim.blocks)
            lacking -= victim.remaining > 0
            if lacking <= 0:
                return victims
        return None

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
