"""What a gateway remembers of its last minutes: for its heartbeat, and for its page."""

import asyncio
import heapq
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from cleave.gateway.access import Caller
from cleave.gateway.deployments import Deployments
from cleave.gateway.timeline import Timeline
from cleave.telemetry.latency import percentile
from cleave.telemetry.traffic import Traffic
from cleave.v1.cluster_pb2 import Member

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

    def begin(self, request_id: str, kind: str, caller: str, traffic: Traffic) -> Timeline:
        self._timelines[caller].append(timeline := Timeline(request_id, kind, caller, traffic))
        return timeline

    def seen_by(self, caller: Caller) -> list[Timeline]:
        """The newest first."""
        seen = chain(*self._timelines.values()) if caller.admin else self._timelines[caller.name]
        return heapq.nlargest(_TIMELINES, seen, key=lambda timeline: timeline.arrived)

    async def keep(self, gateway: Member, deployments: Deployments) -> None:
        """Samples until it is cancelled."""
        while True:
            then, before = time.monotonic(), sum(each.traffic.generated_tokens for each in deployments.all())
            await asyncio.sleep(INTERVAL)
            every = deployments.all()
            recent = {each.name: each.half_minute.recent() for each in every}
            for name, counts in recent.items():
                gateway.deployment_loads[name].ttft_seconds = percentile(counts, 90)
            gateway.load.ttft_seconds = percentile(_joined(recent.values()), 90)
            rate = (sum(each.traffic.generated_tokens for each in every) - before) / (time.monotonic() - then)
            ttfts, itls = _joined(each.ttfts.recent() for each in every), _joined(each.itls.recent() for each in every)
            self.samples.append(Sample(time.time(), _spread(ttfts), _spread(itls), rate))


def _joined(histograms: Iterable[list[int]]) -> list[int]:
    return [sum(counts) for counts in zip(*histograms, strict=True)] or [0]


def _spread(counts: list[int]) -> tuple[float, float] | None:
    return (percentile(counts, 50), percentile(counts, 90)) if any(counts) else None
