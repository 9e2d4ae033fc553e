"""What the controller tells Prometheus."""

from collections.abc import Iterator
from functools import partial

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
        gauge = partial(GaugeMetricFamily, labels=["role", "model"])
        replicas = gauge("cleave_controller_replicas", "The size that the leader chose.")
        stale = gauge("cleave_controller_stale", "1 while the load is unknown.")
        limited = gauge("cleave_controller_limited", "1 while the maximum or the GPU budget withholds workers.")
        troubles = self._scaler.troubles
        for spec, count in self._scaler.replicas.items():
            labels = [spec.role, spec.model]
            replicas.add_metric(labels, count)
            stale.add_metric(labels, troubles.get(spec) == STALE)
            limited.add_metric(labels, troubles.get(spec) == LIMITED)
        yield from (replicas, stale, limited)
