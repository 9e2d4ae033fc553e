"""Which holders a worker does not ask for now, as they have failed it."""

import time
from collections.abc import Callable
from typing import NamedTuple

_FIRST_SECONDS = 5.0  # by then the index has dropped a dead holder
_MOST_SECONDS = 320.0


class _Term(NamedTuple):
    end: float
    seconds: float


class Shunning:
    """Each failure in a row doubles the time: a holder behind a firewall stays in the index, and stalls each fetch."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._terms: dict[str, _Term] = {}

    def __contains__(self, holder: str) -> bool:
        return holder in self._terms and self._terms[holder].end > self._clock()

    def failed(self, holder: str) -> None:
        if holder in self:  # the fetches that were under way count once
            return
        now = self._clock()
        self._terms = {other: term for other, term in self._terms.items() if term.end + _MOST_SECONDS > now}
        seconds = min(2 * self._terms[holder].seconds, _MOST_SECONDS) if holder in self._terms else _FIRST_SECONDS
        self._terms[holder] = _Term(now + seconds, seconds)

    def delivered(self, holder: str) -> None:
        self._terms.pop(holder, None)
