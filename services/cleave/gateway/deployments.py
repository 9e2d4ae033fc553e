"""What a gateway keeps apart for each model, so that one's overload or failure leaves the others alone."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from cleave.cluster.catalog import deployment_name
from cleave.cluster.roster import Roster
from cleave.errors import Overloaded
from cleave.settings import Settings
from cleave.telemetry.latency import Window
from cleave.telemetry.traffic import traffic_of

# Requests let in beyond the slots and the queue, so that Redis has the last word unless the gateway is swamped.
_PREPARING = 64


class Deployment:
    def __init__(self, name: str) -> None:
        self.name = name
        self.probation = asyncio.Lock()
        self.traffic = traffic_of(name)
        self.half_minute = Window(self.traffic.ttft)
        self.ttfts, self.itls = Window(self.traffic.ttft, 0), Window(self.traffic.itl, 0)  # since they were last read
        self._working: Counter[str] = Counter()  # by caller; a request that only waits to be read is not counted

    def check_room(self, caller: str, most: int) -> None:
        """Swamped, it still lets in a caller that has less than an equal share."""
        if self._working.total() >= most and self._working[caller] * len(self._working) >= most:
            raise Overloaded("The server's queue is full. Try again shortly.")

    @contextmanager
    def working(self, caller: str) -> Iterator[None]:
        self._working += (own := Counter([caller]))
        try:
            yield
        finally:
            self._working -= own


class Deployments:
    """Requests that come while their model is unknown share the one without a name."""

    def __init__(self, settings: Settings, roster: Roster) -> None:
        self._max_queued = settings.max_queued_requests
        self._roster = roster
        self._by_name: dict[str, Deployment] = {}

    def all(self) -> list[Deployment]:
        for preprocessor in self._roster.names().values():
            self._named(deployment_name(preprocessor))
        return list(self._by_name.values())

    def of(self, model: str) -> Deployment:
        return self._named(self._roster.deployment(model))

    def check_room(self, deployment: Deployment, caller: str) -> None:
        deployment.check_room(caller, self._roster.capacity(deployment.name) + self._max_queued + _PREPARING)

    def _named(self, name: str) -> Deployment:
        if name not in self._by_name:
            self._by_name[name] = Deployment(name)
        return self._by_name[name]
