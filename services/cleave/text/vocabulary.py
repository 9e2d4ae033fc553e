"""What a tokenizer needs from its file, whatever the file's format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class AddedToken:
    """A token that is cut out of a text before the rest is split into pieces."""

    id: int
    text: str
    special: bool
    lstrip: bool = False
    rstrip: bool = False


class Vocabulary(ABC):
    added: list[AddedToken]
    # What the tokenizer puts around a text when asked to: BOS, or CLS and SEP.
    prefix_ids: tuple[int, ...]
    suffix_ids: tuple[int, ...]
    # Whether a text gets a space in front, and whether each stretch after an added token gets one too.
    leading_space: bool
    space_after_added: bool

    @abstractmethod
    def spelling(self, token_id: int) -> str | None:
        """The token as the file writes it."""

    @abstractmethod
    def token_id(self, spelling: str) -> int | None: ...

    @abstractmethod
    def raw_bytes(self, spelling: str) -> bytes:
        """What a token other than an added one stands for."""

    @abstractmethod
    def pieces(self, text: str, *, leading_space: bool) -> list[int]:
        """Tokenizes a stretch of text without looking for added tokens."""

    def encode(self, text: str) -> list[int] | None:
        """The whole text, added tokens included, where the format's library can do that."""
        return None

    def decode(self, token_ids: Sequence[int]) -> str | None:
        """The tokens' text, where the format's library knows the added tokens."""
        return None


def sentencepiece_bytes(spelling: str) -> bytes:
    if len(spelling) == 6 and spelling.startswith("<0x") and spelling.endswith(">"):
        return bytes.fromhex(spelling[3:5])
    return spelling.replace("▁", " ").encode()
