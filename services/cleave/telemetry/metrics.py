"""The Prometheus registries, and the metrics of the services behind a gateway. No label's value is a request's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from cleave.settings import SERVICES, WORKERS
from cleave.telemetry.kv import kv_readings
from cleave.telemetry.latency import Latency
from cleave.v1.cluster_pb2 import Member

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

disable_created_metrics()  # type: ignore[no-untyped-call]


def _new_registry() -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


# By role, so that a process shows only what it counts.
REGISTRIES: defaultdict[str, CollectorRegistry] = defaultdict(_new_registry)


class Histograms(Collector):
    def __init__(self, role: str, name: str, text: str, *labels: str) -> None:
        self._series: defaultdict[tuple[str, ...], Latency] = defaultdict(Latency)
        self._name, self._text, self._labels = name, text, labels
        REGISTRIES[role].register(self)

    def labels(self, *values: str) -> Latency:
        return self._series[values]

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        for values, latency in self._series.copy().items():
            family.add_metric(values, latency.buckets(), latency.total)
        yield family


class OfModel(Collector):
    """A service's registry, with its model as a label of Cleave's own metrics."""

    def __init__(self, registry: CollectorRegistry, model: str) -> None:
        self._registry, self._model = registry, model

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            if family.name.startswith("cleave_"):
                family.samples = [each._replace(labels=each.labels | {"model": self._model}) for each in family.samples]
            yield family


def _latency(role: str, name: str, text: str) -> Latency:
    return Histograms(role, name, text).labels()


def _counter(role: str, name: str, text: str, *labels: str) -> Counter:
    return Counter(name, text, labels, registry=REGISTRIES[role])


HTTP_RESPONSES = _counter("gateway", "cleave_http_responses_total", "Answers to POST requests.", "status")
PREPARE_TIME = _latency("preprocessor", "cleave_prepare_seconds", "From a request to its token ids and pixels.")
REPLIES = _counter("postprocessor", "cleave_replies_total", "Choices that have finished.", "finish_reason")
PREFILL_TOKENS = _counter("prefill", "cleave_prefill_tokens_total", "Prompt tokens computed for decode workers.")
DECODE_ITL = _latency(
    "decode", "cleave_decode_gap_seconds", "Inter-token latency: between two steps that give a stream tokens."
)


class _Reading(NamedTuple):
    name: str
    text: str
    roles: Sequence[str]
    read: Callable[[Member], float]


_READINGS = (
    _Reading("requests_in_flight", "Requests in flight.", SERVICES, lambda m: m.load.requests),
    _Reading("draining", "1 while it takes no new work.", SERVICES, lambda m: m.draining),
    _Reading("slots", "Sequences that can run at once.", WORKERS, lambda m: m.slots),
    _Reading("queued_tokens", "Prompt tokens still to compute.", WORKERS, lambda m: m.load.queued_tokens),
    _Reading("kv_blocks_held", "KV blocks that live requests hold.", WORKERS, lambda m: m.load.blocks_held),
    _Reading("kv_blocks_cached", "KV blocks in the prefix cache.", WORKERS, lambda m: m.load.blocks_cached),
    _Reading("kv_blocks_capacity", "KV blocks in the pool.", WORKERS, lambda m: m.load.blocks_total),
    _Reading("kv_blocks_sent_total", "KV blocks handed off.", WORKERS, lambda m: m.load.blocks_sent),
    _Reading("kv_blocks_received_total", "KV blocks taken in.", WORKERS, lambda m: m.load.blocks_received),
    _Reading("preemptions_total", "Sequences that gave their blocks up.", WORKERS, lambda m: m.load.preemptions),
)


class OwnLoad(Collector):
    """This process's last heartbeat."""

    def __init__(self, member: Member) -> None:
        self._member = member

    def collect(self) -> Iterator[Metric]:
        return _readings("cleave_", [self._member], ["role"])


class ClusterLoad(Collector):
    """Every member's last heartbeat, under other names, so that no sum counts a member twice."""

    def __init__(self, members: Iterable[Member]) -> None:
        self._members = list(members)

    def collect(self) -> Iterator[Metric]:
        return _readings("cleave_member_", self._members, ["role", "member", "model"])


def _readings(prefix: str, members: Sequence[Member], labels: Sequence[str]) -> Iterator[Metric]:
    for name, text, roles, read in _READINGS:
        family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
            prefix + name, text, labels=labels
        )
        for member in members:
            if member.role in roles:
                family.add_metric([member.role, member.peer.id, member.model][: len(labels)], read(member))
        if family.samples:
            yield family
    yield from kv_readings(prefix, members, labels)
