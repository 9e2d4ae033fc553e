"""Turns a prompt into token ids that fit, without tokenizing much more of it than can."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cleave.errors import ContextLengthExceeded
from cleave.text.tokenizer import Tokenizer

# A text is tokenized in stretches that double, from about what the limit holds up to what no real text needs.
_FIRST_CHARACTERS_PER_TOKEN = 6
_MOST_CHARACTERS_PER_TOKEN = 96
_MOST_TRUNCATED_CHARACTERS = 4 << 20
# Cutting a text can change the tokens next to the cut.
_MARGIN = 128


@dataclass(frozen=True)
class TokenRoom:
    """How many tokens a prompt may have, and what becomes of a longer one."""

    limit: int
    param: str
    context: int  # the model's, for the error
    truncate: bool = False
    keep_end: bool = False

    def exceeded(self, size: str) -> ContextLengthExceeded:
        return ContextLengthExceeded(
            f"This model's maximum context length is {self.context} tokens. However, your {self.param} resulted in "
            f"{size}. Please reduce the length of the {self.param}.",
            param=self.param,
        )

    def fit(self, token_ids: Sequence[int], spare: int = 0) -> Sequence[int]:
        """Leaves room for `spare` more tokens."""
        keep = self.limit - spare
        if len(token_ids) <= keep:
            return token_ids
        if not self.truncate:
            raise self.exceeded(f"{len(token_ids) + spare} tokens")
        keep = max(keep, 0)
        return token_ids[len(token_ids) - keep :] if self.keep_end else token_ids[:keep]


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def refuse_if_far_too_long(self, text: str, room: TokenRoom) -> None:
        """For a text that is worked on as a whole before it is encoded, so truncating does not save that work."""
        if not room.truncate:
            self._enough(text, (), room)
        elif len(text) > max(_MOST_TRUNCATED_CHARACTERS, room.context * _MOST_CHARACTERS_PER_TOKEN):
            raise room.exceeded(f"{len(text)} characters, which is too many to truncate")

    def encode(
        self, text: str, room: TokenRoom, *, special: bool, literal: Collection[int] = ()
    ) -> tuple[Sequence[int], bool]:
        """The ids, and whether some were cut off. `special` adds BOS, or CLS and SEP, where the text has none."""
        token_ids = self._enough(text, literal, room)
        if token_ids is None:
            token_ids = self._tokenizer.encode(text, literal=literal)
        prefix, suffix = (self._tokenizer.prefix_ids, self._tokenizer.suffix_ids) if special else ((), ())
        if prefix and tuple(token_ids[: len(prefix)]) == prefix:
            token_ids = token_ids[len(prefix) :]
        kept = room.fit(token_ids, spare=len(prefix) + len(suffix))
        return room.fit([*prefix, *kept, *suffix]), len(kept) < len(token_ids)

    def _enough(self, text: str, literal: Collection[int], room: TokenRoom) -> list[int] | None:
        """The ids of a stretch that more than fills the room. None when the whole text has to be tokenized."""
        size, most = ((room.limit + _MARGIN) * n for n in (_FIRST_CHARACTERS_PER_TOKEN, _MOST_CHARACTERS_PER_TOKEN))
        if len(text) > most and not room.truncate:
            raise room.exceeded(f"{len(text)} characters")
        while size < len(text):
            start = len(text) - size if room.keep_end else 0
            shifted = {place - start for place in literal}
            token_ids = self._tokenizer.encode(text[start : start + size], literal=shifted)
            if len(token_ids) > room.limit + _MARGIN or size >= most:
                if not room.truncate:
                    raise room.exceeded(f"more than {room.limit} tokens")
                return token_ids
            size *= 2
        return None
