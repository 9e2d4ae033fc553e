"""What the controller tells Prometheus."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cleave.controller.election import Election
from cleave.controller.scaler import LIMITED, STALE, Scaler


class ScalerMetrics(Collector):
    def __init__(self, scaler: Scaler, election: Election) -> None:
        self._scaler = scaler
        self._election = election

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("cleave_controller_leader", "1 while this controller leads.", self._election.leading)
        replicas = GaugeMetricFamily("cleave_controller_replicas", "The size that the leader chose.", labels=["role"])
        stale = GaugeMetricFamily("cleave_controller_stale", "1 while the load is unknown.", labels=["role"])
        limited = GaugeMetricFamily(
            "cleave_controller_limited", "1 while the maximum or the GPU budget withholds workers.", labels=["role"]
        )
        troubles = self._scaler.troubles
        for role, count in self._scaler.replicas.items():
            replicas.add_metric([role], count)
            stale.add_metric([role], troubles.get(role) == STALE)
            limited.add_metric([role], troubles.get(role) == LIMITED)
        yield from (replicas, stale, limited)
