"""Guesses a sequence's next tokens from what followed the same ones earlier in it.

A guess only adds rows to a step. Each token is still sampled from its own row, and the rows after a wrong guess are
thrown away, so the reply is the same with or without.
"""

_GRAM = 3
_MOST_PROOF = 16


class Drafter:
    """Follows one earlier passage for as long as it predicts the text, and guesses more the longer it has."""

    def __init__(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids  # the sequence's own list, which grows
        self._read = _GRAM - 1
        self._follows: dict[tuple[int, ...], int] = {}  # the position after each n-gram's latest occurrence
        self._source = 0  # the position whose token is predicted to come next; 0 for none
        self._streak = 0  # the tokens that this passage has predicted, which costs no rows to learn
        self._proof = 1  # the streak to wait for; it rises while guesses fail

    def propose(self, limit: int) -> list[int]:
        self._catch_up()
        if not self._source or self._streak < self._proof:
            return []
        count = min(limit, self._streak - self._proof + 2)
        passage = self._token_ids[self._source : self._source + count]
        return (passage * count)[:count]  # a passage that runs into the present is a loop

    def judge(self, right: bool) -> None:
        self._proof = max(1, self._proof - 1) if right else min(_MOST_PROOF, self._proof + 2)

    def _catch_up(self) -> None:
        tokens = self._token_ids
        for end in range(self._read + 1, len(tokens) + 1):
            gram = tuple(tokens[end - _GRAM : end])
            if self._source and tokens[self._source] == gram[-1]:
                self._source, self._streak = self._source + 1, self._streak + 1
            else:
                self._source, self._streak = self._follows.get(gram, 0), 0
            self._follows[gram] = self._read = end
