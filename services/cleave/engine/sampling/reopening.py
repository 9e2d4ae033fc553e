"""Keeps a model whose reasoning budget is spent from writing markers where its answer should begin."""

from collections.abc import Sequence

from cleave.ops.sampling import Rules
from cleave.reasoning.tracker import ReasoningTracker


class HeadTokens:
    """The tokens that would complete the head of a marker. A worker's choices share them."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes
        self._found: dict[tuple[tuple[bytes, ...], bytes], list[int]] = {}

    def after(self, held: bytes, heads: tuple[bytes, ...]) -> list[int]:
        if (heads, held) not in self._found:
            rests = tuple(head[len(held) :] for head in heads if head.startswith(held) and head != held)
            tokens = self._token_bytes if held else map(bytes.lstrip, self._token_bytes)
            self._found[heads, held] = [token_id for token_id, token in enumerate(tokens) if token.startswith(rests)]
        return self._found[heads, held]


class ReopeningBan:
    def __init__(self, tracker: ReasoningTracker, heads: Sequence[bytes], tokens: HeadTokens) -> None:
        self._tracker = tracker
        self._heads = tuple(heads)
        self._tokens = tokens

    def describe(self, rules: Rules) -> None:
        if self._tracker.must_answer:
            rules.ban(self._tokens.after(self._tracker.held, self._heads))

    def observe(self, token_id: int) -> None:
        pass
