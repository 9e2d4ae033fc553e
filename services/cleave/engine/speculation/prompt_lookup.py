"""Prompt lookup: a sequence's draft tokens are those that followed the same tokens earlier in it."""

import sys
from weakref import WeakKeyDictionary

from cleave.engine.sequence import Sequence
from cleave.engine.speculation.base import Proposer

_GRAM = 3
_RECENT = 32  # of a long run of new tokens, such as a prompt, only the last are followed; the others are just searched
_WINDOW = 32_768  # tokens that are searched, back from the last
_PIECE = 1024  # tokens by which the window reaches further back in one step
# How often a passage predicts the next token in ordinary text, by the number of tokens that it has matched so far.
_USUAL_ODDS = (0.0, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.85, 0.9)
_LEARNING_RATE = 0.1
_WORTH_A_ROW = 0.3  # the chance that its draft token and all before it are right


class PromptLookup(Proposer):
    def __init__(self) -> None:
        self._followers: WeakKeyDictionary[Sequence, PassageFollower] = WeakKeyDictionary()

    def propose(self, limits: dict[Sequence, int], budget: int) -> dict[Sequence, list[int]]:
        drafts = {}
        for sequence, limit in limits.items():
            if (follower := self._followers.get(sequence)) is None:
                follower = self._followers[sequence] = PassageFollower(sequence.token_ids)
            unknown = sequence.placeholder is not None  # then the first prediction is of that token, and needs no row
            drafts[sequence] = follower.propose(min(limit, budget) + unknown)[unknown:]
            if (budget := budget - len(drafts[sequence])) <= 0:
                break
        return drafts


class PassageFollower:
    """Follows one earlier passage for as long as it predicts the text. The odds are learnt without spending rows."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids  # the sequence's own list, which grows
        self._read = _GRAM - 1
        # A character for each token from `_first` on. Searching a string is so fast that it needs no index.
        self._window, self._first = "", 0
        self._source = 0  # the position whose token is predicted to come next
        self._matched = 0  # as an index into the odds; 0 for no passage
        self._odds = list(_USUAL_ODDS)

    def propose(self, limit: int) -> list[int]:
        self._slide()
        self._catch_up()
        count, chance, last = 0, self._odds[self._matched], len(self._odds) - 1
        while count < limit and chance >= _WORTH_A_ROW:
            count += 1
            chance *= self._odds[min(self._matched + count, last)]
        passage = self._token_ids[self._source : self._source + count]
        return (passage * count)[:count]  # a passage that runs into the present is a loop

    def _slide(self) -> None:
        tokens, window, first = self._token_ids, self._window, self._first
        if len(tokens) - first - len(window) > _PIECE:
            window, first = "", len(tokens)
        self._first = start = max(0, first - _PIECE, len(tokens) - _WINDOW)
        earlier, later = _spell(tokens[start:first]), _spell(tokens[first + len(window) :])
        self._window = earlier + window[max(0, start - first) :] + later

    def _catch_up(self) -> None:
        tokens, odds = self._token_ids, self._odds
        if (recent := len(tokens) - _RECENT) > self._read:
            self._read, self._matched = recent, 0
        for end in range(self._read + 1, len(tokens) + 1):
            right = self._matched > 0 and tokens[self._source] == tokens[end - 1]
            odds[self._matched] += _LEARNING_RATE * (right - odds[self._matched])
            self._source, self._matched = (self._source + 1, min(self._matched + 1, len(odds) - 1)) if right else (0, 0)
            self._search(end - self._first)
            self._read = end

    def _search(self, end: int) -> None:
        """Turns to the latest passage that matches more of the tokens before `end` than the present one does."""
        window, before = self._window, end - 1
        for size in range(self._matched + 1, _GRAM + 1):
            if (found := window.rfind(window[end - size : end], 0, before)) < 0:
                return
            before = found + size  # a longer match ends no later
            self._source, self._matched = self._first + before, size


def _spell(token_ids: list[int]) -> str:
    return "".join([chr(token_id % sys.maxunicode) for token_id in token_ids])
