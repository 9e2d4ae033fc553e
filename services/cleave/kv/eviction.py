"""The order in which a pool gives up the cached blocks that nobody holds: least recently used, with two exceptions."""

import math
import time
from collections import OrderedDict
from typing import Literal

# "duplicate": another worker keeps it too. "reused": most of its prompt was a cache hit, as in a chat that goes on.
Standing = Literal["duplicate", "ordinary", "reused"]

_REUSED_LASTS = 2  # times as long as an ordinary block. More loses hits again, on a published chat trace.
_STALE_SECONDS = 1800  # idle for longer, a block is worth less than a duplicate, which may spare a copy or a replay


class IdleBlocks:
    def __init__(self) -> None:
        # Each block with the time since when it is idle, the oldest first.
        self._duplicates, self._ordinary, self._reused = (OrderedDict[int, float]() for _ in range(3))
        self._queues = {"duplicate": self._duplicates, "ordinary": self._ordinary, "reused": self._reused}

    def __len__(self) -> int:
        return len(self._duplicates) + len(self._ordinary) + len(self._reused)

    def lifetime(self, room: int) -> float:
        """The seconds that an ordinary block would last among `room`, at the pace at which blocks have come."""
        kept = len(self._ordinary) + len(self._reused)
        return self._oldest()[0] * room / kept if kept else math.inf

    def add(self, blocks: list[int], standing: Standing) -> None:
        self._queues[standing].update(dict.fromkeys(blocks, time.monotonic()))

    def remove(self, block: int) -> None:
        for queue in self._ordinary, self._reused, self._duplicates:
            if queue.pop(block, None) is not None:
                return

    def pop(self) -> int:
        age, queue = self._oldest()
        return (self._duplicates if self._duplicates and age < _STALE_SECONDS else queue).popitem(last=False)[0]

    def _oldest(self) -> tuple[float, OrderedDict[int, float]]:
        """The age of the next block to go, duplicates apart, and its queue."""
        now = time.monotonic()
        ordinary = now - next(iter(self._ordinary.values()), math.inf)
        reused = (now - next(iter(self._reused.values()), math.inf)) / _REUSED_LASTS
        return (ordinary, self._ordinary) if ordinary >= reused else (reused, self._reused)
