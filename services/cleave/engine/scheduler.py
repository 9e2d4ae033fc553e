"""Decides which sequences hold blocks and which tokens run in each step. No tensor is touched here.

Nothing deadlocks, because the pool fits any one sequence and one that grows may preempt all the others.
A step may be scheduled while the last is still in flight; a sequence that loses its blocks loses its share of that too.
"""

from bisect import bisect_left, insort

from cleave.engine.fairness import CONSIDERED, Holdings, Turns
from cleave.engine.sequence import Chunk, Sequence
from cleave.engine.speculation.base import Proposer
from cleave.kv.manager import CachedPrefix, KVCacheManager
from cleave.settings import Settings

_HEAD_STEPS_IN_A_ROW = 3  # or a run of transfers would keep the running streams from their next token


def _rank(sequence: Sequence) -> tuple[int, int]:
    return sequence.rank


class Scheduler:
    def __init__(self, settings: Settings, kv: KVCacheManager, proposer: Proposer, speculates_among: int) -> None:
        self.waiting: list[Sequence] = []  # by rank
        self.running: list[Sequence] = []  # by rank
        self.preemptions = 0
        self.hit_tokens = 0  # that the prefix cache had
        self._settings = settings
        self._kv = kv
        self._proposer = proposer
        self._speculates_among = speculates_among  # a step with more sequences has no draft tokens
        self._turns = Turns()
        self._head_steps = 0

    @property
    def generating(self) -> int:
        """How many streams a prompt's chunks would hold up."""
        return sum(sequence.remaining == 1 and sequence.room > 0 for sequence in self.running)

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_rank)

    def remove(self, sequence: Sequence) -> None:
        """Frees its blocks. Does nothing to a sequence that is not here."""
        queue = self.running if sequence.admitted else self.waiting
        index = bisect_left(queue, sequence.rank, key=_rank)
        if index < len(queue) and queue[index] is sequence:
            del queue[index]
        self._kv.free(sequence)
        sequence.in_flight, sequence.admitted, sequence.last_state = None, False, b""

    def admit(self) -> list[Sequence]:
        """Reserves whole prompts while there is room. Gives the sequences that were admitted or found more cached."""
        moved = [sequence for sequence in self.running if sequence.remaining > 1 and self._catch_up(sequence)]
        slots = self._settings.max_num_seqs
        if not self.waiting or (active := self._active()) >= slots:
            return moved
        holdings, stuck = Holdings(self.running), list[Sequence]()
        for sequence in sorted(self.waiting[:CONSIDERED], key=holdings.admission_order):
            if active >= slots:
                break
            if sequence.parent is None:
                if sequence.pinned and active + holdings.headroom(sequence, slots) >= slots:
                    continue
                if not all(self._may_pass(sequence, other) for other in stuck):
                    continue
            elif sequence.parent.remaining:
                continue
            preemptions = self.preemptions
            headroom = 0 if sequence.parent else holdings.headroom(sequence, self._kv.total)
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
        """The next step: a token for each sequence that is generating, then chunked prefill, then draft tokens."""
        budget = self._settings.max_num_batched_tokens
        ready = [s for s in list(self.running) if s.admitted and s.due and s.runnable and self._grow(s)]
        ready = [s for s in ready if s.admitted]  # one that grew later may have preempted it
        chunks = [s.chunk(1) for s in ready if s.due == 1]
        if len(chunks) >= budget:
            return self._share(ready, budget)
        prompts = self._share([s for s in ready if s.due > 1], budget - len(chunks))
        if len(chunks) + len(prompts) <= self._speculates_among:
            # Rows are cheap only while a step has so few that reading the weights is most of its time.
            budget = min(budget, 1 + self._settings.speculative_tokens)
            if (budget := budget - len(chunks) - sum(len(chunk.token_ids) for chunk in prompts)) > 0:
                self._speculate({chunk.sequence: chunk for chunk in chunks}, budget)
        return chunks + prompts

    def schedule_heads(self) -> list[Chunk]:
        """The last tokens whose hidden states are known. They take a short step of their own, or else run again."""
        known = self.running if self._head_steps < _HEAD_STEPS_IN_A_ROW else []
        heads = [sequence.chunk(1) for sequence in known if sequence.last_state and sequence.runnable]
        self._head_steps = self._head_steps + 1 if heads else 0
        return heads

    def launched(self, chunks: list[Chunk]) -> None:
        """After the step before theirs has been collected, which may have finished some."""
        for chunk in chunks:
            if chunk.sequence.admitted:
                chunk.sequence.in_flight = chunk

    def collected(self, chunks: list[Chunk]) -> None:
        """Only now does their KV count as computed. Sequences that have finished leave."""
        for chunk in chunks:
            sequence, stop = chunk.sequence, chunk.stop
            if sequence.in_flight is chunk and sequence.error is None:
                if not sequence.last_state:
                    sequence.work += max(0, min(stop, len(sequence.job.token_ids)) - chunk.start)
                sequence.in_flight, sequence.last_state = None, b""
                self._kv.commit(sequence, stop)
            if sequence.finished:
                self.remove(sequence)

    def credit(self, sequence: Sequence, tokens: int, last_state: bytes = b"") -> None:
        """Counts prompt tokens that were run for it elsewhere."""
        sequence.work += tokens
        sequence.last_state = last_state

    def _active(self) -> int:
        return sum(sequence.remaining > 0 for sequence in self.running)

    def _reserve(self, sequence: Sequence, active: int, headroom: int) -> bool:
        prefix = self._kv.find_prefix(sequence, sequence.reusable, sequence.parent)
        # A block to spare for each active sequence, or a newcomer's first step would preempt it.
        lacking = self._kv.shortfall(prefix, sequence.target) + active + headroom
        if (victims := self._victims(sequence, prefix, lacking, active) if lacking > 0 else []) is None:
            return False
        for victim in victims:
            self._preempt(victim)
        self._kv.reserve(sequence, prefix, sequence.target)
        sequence.admitted, sequence.overtaken = True, 0
        sequence.admissions += 1
        if sequence.parent is None:
            self.hit_tokens += prefix.tokens
        elif not sequence.preempted:
            self.credit(sequence, sequence.parent.work)
        return True

    def _catch_up(self, sequence: Sequence) -> bool:
        """Takes blocks that others have cached since it was admitted: prompts that arrive together share work too."""
        reached = sequence.computed if sequence.in_flight is None else sequence.in_flight.stop
        if moved := sequence.runnable and self._kv.catch_up(sequence, sequence.reusable, reached):
            self.hit_tokens += sequence.computed - reached
            sequence.in_flight = None
        return moved

    def _grow(self, sequence: Sequence) -> bool:
        """Finds a block for its newest token, at the cost of those behind it."""
        length = sequence.target + (sequence.placeholder is not None)
        while self._kv.grow(sequence, length) < length:
            if sequence.in_flight is not None:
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

    def _speculate(self, chunks: dict[Sequence, Chunk], budget: int) -> None:
        """Lengthens the chunks by draft tokens, in blocks that nobody else needs."""
        limits = {s: limit for s in chunks if (limit := s.room - 1 - (s.placeholder is not None)) > 0}
        for sequence, drafts in self._proposer.propose(limits, budget).items():
            if drafts:
                chunk = chunks[sequence]
                fits = self._kv.grow(sequence, chunk.stop + len(drafts), leaving=len(self.running))
                chunk.drafts = min(len(drafts), fits - chunk.stop)
                chunk.token_ids += drafts[: chunk.drafts]

    def _may_pass(self, sequence: Sequence, stuck: Sequence) -> bool:
        """A smaller prompt goes past one that does not fit, until as many tokens as that has have gone past."""
        if sequence.request == stuck.request or (sequence.caller == stuck.caller and sequence.rank[0] > stuck.rank[0]):
            return False
        return sequence.target < stuck.target and stuck.overtaken < stuck.target

    def _victims(self, taker: Sequence, prefix: CachedPrefix, lacking: int, active: int) -> list[Sequence] | None:
        """Whose preemption frees `lacking` blocks. None if nobody's does, and so nobody gives way."""
        others = [other for other in self.running if other is not taker.parent]
        if active:
            candidates = Holdings(self.running).victims(taker, self._kv.blocks_for(taker.target), others)
        else:  # only prompts that wait for their forks hold blocks, and none would end by itself
            candidates = (other for other in reversed(others) if not other.pinned and other.rank[1] > taker.rank[1])
        victims = []
        for victim, freed in self._kv.would_free(candidates, prefix):
            victims.append(victim)
            lacking -= freed + (victim.remaining > 0)
            if lacking <= 0:
                return victims
        return None

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.add(sequence)
        sequence.preempted = True
        self.preemptions += 1
