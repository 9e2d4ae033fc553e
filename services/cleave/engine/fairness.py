"""How one worker is shared: first among callers, then by priority, then among requests."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from cleave.engine.sequence import Sequence

CONSIDERED = 1024  # waiting sequences in one step: the offline API may bring any number


class Turns:
    """Orders the sequences that want a step's rows, by the tokens that their callers and requests have been served."""

    def __init__(self) -> None:
        self._callers: dict[str, int] = {}
        self._requests: dict[str, int] = {}
        self._hurried = False

    def order(self, sequences: Iterable[Sequence], budget: int) -> list[list[Sequence]]:
        """A list for each caller. Whoever is absent is forgotten, and a new caller starts level with the least served.

        The shortest goes first, but each counts as longer by what its request's other sequences have been served.
        """
        lists, requests = defaultdict(list), dict[str, int]()
        for sequence in sequences:
            lists[sequence.caller].append(sequence)
            requests[sequence.request] = self._requests.get(sequence.request, 0)
        least = min((served for caller, served in self._callers.items() if caller in lists), default=0)
        self._callers = {caller: self._callers.get(caller, least) for caller in lists}
        self._requests = requests
        for own in lists.values():
            own.sort(key=lambda s: (s.rank[0], max(requests[s.request] - s.work, 0) + s.due))
        return sorted(
            lists.values(), key=lambda own: self._callers[own[0].caller] + min(sum(s.due for s in own), budget)
        )

    def divide(self, sequences: Iterable[Sequence], budget: int) -> dict[Sequence, int]:
        """Each one's rows. A caller's first in rank is sure of a quarter, so that its long prompts do not starve."""
        counts, rows = dict[Sequence, int](), budget
        for own in self.order(sequences, budget):
            first = min(own, key=lambda sequence: sequence.rank)
            counts[first] = min(first.due, -(-budget // 4))
            budget -= counts[first]
            for sequence in own:
                had = counts.get(sequence, 0)
                counts[sequence] = min(sequence.due, had + budget)
                budget -= counts[sequence] - had
        counts = self._hurry({sequence: count for sequence, count in counts.items() if count}, rows)
        for sequence, count in counts.items():
            self.charge(sequence, count)
        return counts

    def charge(self, sequence: Sequence, tokens: int) -> None:
        self._callers[sequence.caller] += tokens
        self._requests[sequence.request] += tokens

    def _hurry(self, counts: dict[Sequence, int], budget: int) -> dict[Sequence, int]:
        """A newcomer's TTFT is the whole step's time. So long work sits out a step that ends a newcomer's prompt.

        Never twice in a row, or a stream of newcomers would starve it.
        """
        light = {
            s: count
            for s, count in counts.items()
            if s.due == 1 or self._requests[s.request] < max(budget, s.work + 1 if count == s.due else 0)
        }
        ending = any(count == sequence.due > 1 for sequence, count in light.items())
        self._hurried = ending and len(light) < len(counts) and not self._hurried
        return light if self._hurried else counts


class Holdings:
    """What callers and requests hold at one moment. A block counts for each sequence that shares it."""

    def __init__(self, running: Iterable[Sequence]) -> None:
        # Each is keyed by callers and by requests.
        self._blocks: Counter[str] = Counter()
        self._sequences: Counter[str] = Counter()
        self._prefilling: Counter[str] = Counter()
        for sequence in running:
            self.count(sequence)

    def count(self, sequence: Sequence, sign: int = 1) -> None:
        for owner in (sequence.caller, sequence.request):
            # A parent that only waits for its forks is nothing to keep: it would stand in for all of them.
            self._blocks[owner] += sign * len(sequence.blocks) * (sequence.remaining > 0)
            self._sequences[owner] += sign
            self._prefilling[owner] += sign * (sequence.remaining > 1)

    def runs(self, request: str) -> bool:
        return self._sequences[request] > 0

    def admission_order(self, sequence: Sequence) -> tuple[int, ...]:
        return self._blocks[sequence.caller], sequence.rank[0], self.runs(sequence.request), sequence.rank[1]

    def preemption_order(self, sequence: Sequence) -> tuple[int, ...]:
        """The greatest goes first. Callers' last sequences go last, youngest first, so that one is sure to finish."""
        priority, arrival = sequence.rank
        if self._sequences[sequence.caller] < 2:
            return 0, arrival
        return 1, self._blocks[sequence.caller], priority, self._sequences[sequence.request], arrival

    def headroom(self, sequence: Sequence, total: int) -> int:
        """How much of `total` it must leave to newcomers. A prompt in a KV transfer cannot be preempted for them."""
        if self._prefilling[sequence.request]:
            return total // 8
        return total // 16 if self._prefilling[sequence.caller] else 0

    def victims(self, taker: Sequence, blocks: int, running: Iterable[Sequence]) -> Iterator[Sequence]:
        """Those that must give way if `taker` is to have `blocks`. Each is counted out as it is given."""
        for victim in sorted(running, key=self.preemption_order, reverse=True):
            if not victim.pinned and self._gives_way(victim, taker, blocks):
                self.count(victim, -1)
                yield victim

    def _gives_way(self, victim: Sequence, taker: Sequence, blocks: int) -> bool:
        if victim.caller != taker.caller:
            giving, taking = victim.caller, taker.caller
        elif victim.request == taker.request or victim.rank[0] != taker.rank[0]:
            return victim.rank > taker.rank
        else:
            giving, taking = victim.request, taker.request
        # The giver keeps at least what the taker then has, and so cannot take it back.
        return self._blocks[giving] - len(victim.blocks) >= self._blocks[taking] + blocks
