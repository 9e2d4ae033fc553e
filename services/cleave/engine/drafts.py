"""Guesses a sequence's next tokens from what followed the same ones earlier in it.

A guess only adds rows to a step. Each token is still sampled from its own row, and the rows after a wrong guess are
thrown away, so the reply is the same with or without.
"""

_GRAM = 3
_RECENT = 32  # of a long run of new tokens, such as a prompt, only the last are followed; the others are just indexed
# How often a passage predicts the next token in ordinary text, by the number of tokens that it has matched so far.
_USUAL_ODDS = (0.0, 0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.85, 0.9)
_LEARNING_RATE = 0.1
_WORTH_A_ROW = 0.3  # the chance that its guess and all before it are right


class Drafter:
    """Follows one earlier passage for as long as it predicts the text. The odds are learnt without spending rows."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids  # the sequence's own list, which grows
        self._read = _GRAM - 1
        self._follows: dict[tuple[int, ...], int] = {}  # the position after each n-gram's latest occurrence
        self._source = 0  # the position whose token is predicted to come next
        self._matched = 0  # as an index into the odds; 0 for no passage
        self._odds = list(_USUAL_ODDS)

    def propose(self, limit: int) -> list[int]:
        self._catch_up()
        count, chance, last = 0, self._odds[self._matched], len(self._odds) - 1
        while count < limit and chance >= _WORTH_A_ROW:
            count += 1
            chance *= self._odds[min(self._matched + count, last)]
        passage = self._token_ids[self._source : self._source + count]
        return (passage * count)[:count]  # a passage that runs into the present is a loop

    def _catch_up(self) -> None:
        tokens, follows, odds = self._token_ids, self._follows, self._odds
        if (recent := len(tokens) - _RECENT) > self._read:
            for size in range(1, _GRAM + 1):
                ends = range(self._read + 1, recent + 1)
                grams = zip(*(tokens[ends.start - back : ends.stop - back] for back in range(size, 0, -1)), strict=True)
                follows.update(zip(grams, ends, strict=True))
            self._read, self._matched = recent, 0
        for end in range(self._read + 1, len(tokens) + 1):
            right = self._matched > 0 and tokens[self._source] == tokens[end - 1]
            odds[self._matched] += _LEARNING_RATE * (right - odds[self._matched])
            self._source, self._matched = (self._source + 1, min(self._matched + 1, len(odds) - 1)) if right else (0, 0)
            for size in range(1, _GRAM + 1):
                gram = tuple(tokens[end - size : end])
                if size > self._matched and gram in follows:
                    self._source, self._matched = follows[gram], size
                follows[gram] = self._read = end
