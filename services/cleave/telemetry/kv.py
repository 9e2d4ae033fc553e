"""The metrics of where workers' KV came from. They are read from the members' heartbeats."""

from collections.abc import Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, Metric

from cleave.v1.cluster_pb2 import Member

_COUNTERS = (  # the field of `Load`, the label of its keys, and the text
    ("hit_tokens", "tier", "Tokens whose KV a worker did not compute, by where it came from."),
    ("fetched_bytes", "tier", "KV that a worker took in, by where it came from."),
    ("computed_tokens", "reason", "Prompt tokens that were left for a worker to compute, by why."),
)


def kv_readings(prefix: str, members: Sequence[Member], labels: Sequence[str]) -> Iterator[Metric]:
    for field, label, text in _COUNTERS:
        family = CounterMetricFamily(f"{prefix}kv_{field}_total", text, labels=[*labels, label])
        for member in members:
            for key, count in sorted(getattr(member.load, field).items()):
                family.add_metric([*[member.role, member.peer.id, member.model][: len(labels)], key], count)
        if family.samples:
            yield family
