"""The rules by which one row of logits becomes a token."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cleave.errors import CleaveError, InvalidRequest
from cleave.v1.decode_pb2 import Scores

Mask = NDArray[np.uint8]  # a bit for each token, lowest first
TokenIds = Sequence[int] | NDArray[np.intp]  # may be shared among choices: never changed in place
# A whole vocabulary of weights this far below the best is lost in the rounding of a float32 sum.
NEGLIGIBLE = 1e-13
_NONE: Iterator[float] = iter(())


class Table:
    """A number for each token, most of them `usual`. A device keeps a copy, and is sent only what changes."""

    def __init__(self, vocab_size: int, usual: float) -> None:
        self.usual = usual
        self.values = np.full(vocab_size, usual, np.float32)
        self.copy: Any = None  # the device's
        self.changed: list[int] = []  # the tokens in which the copy is behind

    def set(self, token_id: int, value: float) -> None:
        self.values[token_id] = value
        if self.copy is not None:
            self.changed.append(token_id)


@dataclass(slots=True)
class Rules:
    """In the order that they apply."""

    forced: int | None = None  # the token, whatever the logits and the other rules say
    processors: Sequence[Callable[[NDArray[np.float32]], None]] = ()  # each changes the row in place
    bias: Table | None = None  # added
    repetition: float = 1.0
    factors: Table | None = None  # 1 or `repetition`, which divides a positive logit and multiplies a negative one
    penalties: Table | None = None  # subtracted
    banned: TokenIds = ()
    allowed: Mask | None = None
    put_off: TokenIds = ()  # banned too, unless nothing else is left
    blamed: str = ""  # the request's field at fault when nothing is left at all
    scale: float = 0.0  # 1 / temperature; 0 takes the likeliest token, and of equal ones the lowest
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0  # of what min-p and top-k have left
    randomness: Iterator[float] = _NONE  # in [0, 1)
    replaced: Sequence[int] = ()  # any of these, once drawn, gives way to `replacement`
    replacement: int = 0
    top_logprobs: int | None = None  # None: no scores
    raw_logprobs: bool = True  # else those after `scale`, which a forced or replaced token does not have

    def ban(self, *groups: TokenIds) -> None:
        some = [ids for ids in (self.banned, *groups) if len(ids)]
        if some:
            self.banned = np.concatenate(some) if len(some) > 1 else some[0]

    def fault(self, peak: float) -> CleaveError:
        """The error for a row whose largest logit, after the bans, is not finite."""
        if peak == -inf:
            return InvalidRequest(
                "No token can come next: bad_words, the output format and logits processors ban them all between them.",
                param=self.blamed,
            )
        return CleaveError("The logits hold NaN or infinity: the model or a logits processor is at fault.")


class Drawn(NamedTuple):
    token_id: int
    scores: Scores | None = None
    replaced: bool = False


def certain(token_id: int, top: int) -> Scores:
    """The processed scores of a token that was not left to chance."""
    ids = [token_id, *(other for other in range(top) if other != token_id)][:top]
    return Scores(logprob=0, rank=1, top_ids=ids, top_logprobs=[0 if other == token_id else -inf for other in ids])


class Ask(NamedTuple):
    row: int  # of the logits
    rules: Rules
    slot: int = -1  # where the device keeps the token, so that -1 - slot stands for it in the next `Batch`
