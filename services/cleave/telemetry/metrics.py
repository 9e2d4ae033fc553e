"""Every Prometheus metric of the five services, declared once. No label takes its value from a request."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from cleave.settings import SERVICES, WORKERS
from cleave.telemetry.latency import Latency
from cleave.v1.cluster_pb2 import Member

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
STAGES = ("prepare", "queue", "prefill", "transfer", "relay")

disable_created_metrics()  # type: ignore[no-untyped-call]


def _new_registry() -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


# By role, so that a process shows only what it counts.
REGISTRIES: defaultdict[str, CollectorRegistry] = defaultdict(_new_registry)


class _Histograms(Collector):
    def __init__(self, role: str, name: str, text: str, stages: Sequence[str] = ()) -> None:
        self.by_stage = {stage: Latency() for stage in stages or [""]}
        self._name, self._text, self._labels = name, text, ["stage"] if stages else []
        REGISTRIES[role].register(self)

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        for stage, latency in self.by_stage.items():
            family.add_metric([stage] if stage else [], latency.buckets(), latency.total)
        yield family


class _Tally(Collector):
    """A counter without a lock, for the per-token path. One thread adds to `count`."""

    def __init__(self, role: str, name: str, text: str) -> None:
        self.count = 0
        self._name, self._text = name, text
        REGISTRIES[role].register(self)

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily(self._name, self._text, self.count)


def _latency(role: str, name: str, text: str) -> Latency:
    return _Histograms(role, name, text).by_stage[""]


def _counter(role: str, name: str, text: str, *labels: str) -> Counter:
    return Counter(name, text, labels, registry=REGISTRIES[role])


# The services behind a gateway tell it their timings, so its metrics alone cover a request's whole way.
REQUESTS = _counter("gateway", "cleave_requests_total", "Requests that have ended.", "kind", "outcome")
HTTP_RESPONSES = _counter("gateway", "cleave_http_responses_total", "Answers to POST requests.", "status")
REQUEST_TIME = _latency("gateway", "cleave_request_seconds", "From arrival to the end, of requests that ended well.")
TTFT = _latency("gateway", "cleave_first_token_seconds", "TTFT: from a request's arrival to its first token.")
TTFT_STAGES = _Histograms(
    "gateway", "cleave_first_token_stage_seconds", "The parts that add up to the TTFT.", STAGES
).by_stage
INTER_TOKEN_LATENCY = _latency(
    "gateway", "cleave_token_gap_seconds", "Inter-token latency: between two deliveries of a choice's tokens."
)
PROMPT_TOKENS = _counter("gateway", "cleave_prompt_tokens_total", "Tokens of the prompts that were run.")
CACHED_TOKENS = _counter("gateway", "cleave_cached_tokens_total", "Prompt tokens that a prefix cache had.")
GENERATED_TOKENS = _Tally("gateway", "cleave_generated_tokens_total", "Tokens generated, reasoning included.")
REASONING_TOKENS = _counter("gateway", "cleave_reasoning_tokens_total", "Thinking tokens of finished choices.")
FORCED_REASONING = _counter("gateway", "cleave_forced_thoughts_total", "Choices whose reasoning a budget ended.")
RESUMES = _counter("gateway", "cleave_resumes_total", "Times that a request was placed again after a failure.")
SLOT_PREEMPTIONS = _counter("gateway", "cleave_slot_preemptions_total", "Times that a request gave slots to another.")
QUEUE_LENGTH = Gauge("cleave_queue_length", "Requests that wait for a slot.", registry=REGISTRIES["gateway"])

PREPARE_TIME = _latency("preprocessor", "cleave_prepare_seconds", "From a request to its token ids and pixels.")
REPLIES = _counter("postprocessor", "cleave_replies_total", "Choices that have finished.", "finish_reason")
PREFILL_TOKENS = _counter("prefill", "cleave_prefill_tokens_total", "Prompt tokens computed for decode workers.")
DECODE_ITL = _latency(
    "decode", "cleave_decode_gap_seconds", "Inter-token latency: between two steps that give a stream tokens."
)

# A series that first appears at 1 has no rate, so those that alerts watch start at 0.
for _outcome in ("ok", "cancelled", "overloaded", "unavailable", "deadline_exceeded", "internal_error"):
    REQUESTS.labels("generate", _outcome)
    REQUESTS.labels("embed", _outcome)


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
    _Reading("kv_blocks_sent_total", "KV blocks handed off.", ["prefill"], lambda m: m.load.blocks_sent),
    _Reading("kv_blocks_received_total", "KV blocks taken in.", ["decode"], lambda m: m.load.blocks_received),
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
        return _readings("cleave_member_", self._members, ["role", "member"])


def _readings(prefix: str, members: Sequence[Member], labels: Sequence[str]) -> Iterator[Metric]:
    for name, text, roles, read in _READINGS:
        family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
            prefix + name, text, labels=labels
        )
        for member in members:
            if member.role in roles:
                family.add_metric([member.role, member.peer.id][: len(labels)], read(member))
        if family.samples:
            yield family
