"""A workload's figures, from its traces."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from cleave.bench.client import Trace


@dataclass(frozen=True)
class Targets:
    """Seconds. A request is good when its TTFT and its mean time per later token are within these."""

    ttft: float = 2.0
    per_token: float = 0.2


@dataclass(frozen=True)
class Figures:
    """Times are seconds, and rates are per second. Failed requests count only in `failed`.

    The fields are the keys of `--json`: `first_token` is the TTFT, and `gap` the inter-token latency.
    """

    requests: int
    failed: int
    total_time: float
    tokens_per_second: float
    decode_tokens_per_second: float  # of one request after its first token; the median
    first_token_median: float
    first_token_p99: float
    gap_median: float
    gap_p99: float
    gap_longest: float
    goodput: float  # good requests


def percentile(values: Sequence[float], fraction: float) -> float:
    """By nearest rank; 0 for no values."""
    return sorted(values)[math.ceil(fraction * len(values)) - 1] if values else 0.0


def inter_token_latencies(trace: Trace) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(trace.chunks)]


def _per_token(trace: Trace) -> float:
    return (trace.chunks[-1] - trace.chunks[0]) / max(trace.tokens - 1, 1)


def summarize(traces: Sequence[Trace], targets: Targets) -> Figures:
    """At least one request must have succeeded."""
    done = [trace for trace in traces if not trace.error]
    total = max(trace.chunks[-1] for trace in done)
    ttfts = [trace.chunks[0] - trace.sent for trace in done]
    watched = [trace for trace in done if trace.arrival.watched]
    itls = [itl for trace in watched for itl in inter_token_latencies(trace)]
    good = [
        ttft <= targets.ttft and _per_token(trace) <= targets.per_token for ttft, trace in zip(ttfts, done, strict=True)
    ]
    return Figures(
        requests=len(traces),
        failed=len(traces) - len(done),
        total_time=total,
        tokens_per_second=sum(trace.tokens for trace in done) / total,
        decode_tokens_per_second=percentile([1 / pace for pace in map(_per_token, watched) if pace], 0.5),
        first_token_median=percentile(ttfts, 0.5),
        first_token_p99=percentile(ttfts, 0.99),
        gap_median=percentile(itls, 0.5),
        gap_p99=percentile(itls, 0.99),
        gap_longest=percentile(itls, 1),
        goodput=sum(good) / total,
    )
