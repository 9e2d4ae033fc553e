"""A histogram of durations that is cheap enough for every token, and gives percentiles of its recent past."""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate

# Seconds, from 1 ms to 750 s. Percentiles use them all, and Prometheus gets the round ones.
_STEPS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 7.5)
_BOUNDS = [round(step * 10**power, 5) for power in range(-3, 3) for step in _STEPS]
_EXPORTED = [index for index in range(len(_BOUNDS)) if _STEPS[index % len(_STEPS)] in (1, 2.5, 5)]


class Latency:
    """One thread may observe. Any may read."""

    def __init__(self) -> None:
        self.counts = [0] * (len(_BOUNDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BOUNDS, seconds)] += 1
        self.total += seconds

    def buckets(self) -> list[tuple[str, float]]:
        """Upper bounds and cumulative counts, as Prometheus takes them."""
        below = list(accumulate(self.counts))
        return [*((str(float(_BOUNDS[index])), below[index]) for index in _EXPORTED), ("+Inf", below[-1])]


class Window:
    """What a histogram has seen in the last `seconds`. Its edge is as sharp as `recent` is called often."""

    def __init__(self, latency: Latency, seconds: float = 30, clock: Callable[[], float] = time.monotonic) -> None:
        self._latency = latency
        self._seconds = seconds
        self._clock = clock
        self._past = deque([(clock(), latency.counts.copy())])

    def recent(self) -> list[int]:
        now, counts = self._clock(), self._latency.counts.copy()
        while len(self._past) > 1 and self._past[1][0] <= now - self._seconds:
            self._past.popleft()
        before = self._past[0][1]
        self._past.append((now, counts))
        return [count - earlier for count, earlier in zip(counts, before, strict=True)]


def percentile(counts: Sequence[int], percent: float) -> float:
    """Interpolated within its bucket; 0 when nothing was counted."""
    below = list(accumulate(counts))
    if not below[-1]:
        return 0.0
    rank = below[-1] * percent / 100
    index = bisect_left(below, rank)
    if index == len(_BOUNDS):
        return float(_BOUNDS[-1])
    low = _BOUNDS[index - 1] if index else 0
    return float(_BOUNDS[index] - (_BOUNDS[index] - low) * (below[index] - rank) / counts[index])
