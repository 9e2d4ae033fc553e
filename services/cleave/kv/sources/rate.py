"""How long it has lately taken to fetch or to compute a number of tokens."""

import time
from collections import deque
from collections.abc import Callable
from statistics import median

_KEPT, _ENOUGH = 7, 3  # samples in one class of size
_STALE_SECONDS = 60


class Rate:
    """Sizes within a factor of four form a class, since fixed costs weigh on small jobs only. For any thread."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._classes = [deque[float](maxlen=_KEPT) for _ in range(16)]  # seconds a token
        self._measured = [0.0] * len(self._classes)

    def record(self, tokens: int, seconds: float) -> None:
        size = _size_class(tokens)
        self._classes[size].append(seconds / tokens)
        self._measured[size] = self._clock()

    def seconds(self, tokens: int) -> float | None:
        """By jobs of about this size. None if there were too few lately: so what was slow once is tried again."""
        size = _size_class(tokens)
        known = len(samples := self._classes[size].copy()) >= _ENOUGH
        return tokens * median(samples) if known and self._clock() - self._measured[size] < _STALE_SECONDS else None

    def at_most(self, tokens: int) -> float | None:
        """By jobs of this size or smaller, of any age."""
        rates = [median(each.copy()) for each in self._classes[: _size_class(tokens) + 1] if len(each) >= _ENOUGH]
        return tokens * min(rates) if rates else None


def _size_class(tokens: int) -> int:
    return tokens.bit_length() // 2
