"""What a gateway remembers of its last minutes: for its heartbeat, and for its page."""

import asyncio
import heapq
import time
from collections import defaultdict, deque
from dataclasses import dataclass
from itertools import chain

from cleave.gateway.access import Caller
from cleave.gateway.timeline import Timeline
from cleave.telemetry import metrics
from cleave.telemetry.latency import Window, percentile
from cleave.v1.cluster_pb2 import Load

INTERVAL = 2  # seconds between samples
_SAMPLES = 150
_TIMELINES = 40


@dataclass(frozen=True)
class Sample:
    """One interval. Latencies are the median and the 90th percentile in seconds, or None when nothing was seen."""

    time: float
    ttft: tuple[float, float] | None
    itl: tuple[float, float] | None
    tokens_per_second: float


class History:
    def __init__(self) -> None:
        self.samples: deque[Sample] = deque(maxlen=_SAMPLES)
        # By caller, so that a busy one does not push out the others'.
        self._timelines: defaultdict[str, deque[Timeline]] = defaultdict(lambda: deque(maxlen=_TIMELINES))

    def begin(self, request_id: str, kind: str, caller: str) -> Timeline:
        self._timelines[caller].append(timeline := Timeline(request_id, kind, caller))
        return timeline

    def seen_by(self, caller: Caller) -> list[Timeline]:
        """The newest first."""
        seen = chain(*self._timelines.values()) if caller.admin else self._timelines[caller.name]
        return heapq.nlargest(_TIMELINES, seen, key=lambda timeline: timeline.arrived)

    async def keep(self, load: Load) -> None:
        """Samples until it is cancelled."""
        half_minute = Window(metrics.TTFT)
        ttfts, itls = Window(metrics.TTFT, 0), Window(metrics.INTER_TOKEN_LATENCY, 0)
        while True:
            then, tokens = time.monotonic(), metrics.GENERATED_TOKENS.count
            await asyncio.sleep(INTERVAL)
            load.ttft_seconds = percentile(half_minute.recent(), 90)
            rate = (metrics.GENERATED_TOKENS.count - tokens) / (time.monotonic() - then)
            self.samples.append(Sample(time.time(), _spread(ttfts), _spread(itls), rate))


def _spread(window: Window) -> tuple[float, float] | None:
    counts = window.recent()
    return (percentile(counts, 50), percentile(counts, 90)) if any(counts) else None
