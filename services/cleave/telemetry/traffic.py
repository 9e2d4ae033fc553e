"""A gateway's metrics for each model. The services tell it their timings, so these cover a request's whole way."""

from collections.abc import Iterator
from functools import cache

from prometheus_client import Counter, Gauge
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from cleave.telemetry.metrics import REGISTRIES, Histograms

STAGES = ("prepare", "queue", "prefill", "transfer", "relay")


def _counter(name: str, text: str, *labels: str) -> Counter:
    return Counter(name, text, ["model", *labels], registry=REGISTRIES["gateway"])


def _histograms(name: str, text: str, *labels: str) -> Histograms:
    return Histograms("gateway", name, text, "model", *labels)


_REQUESTS = _counter("cleave_requests_total", "Requests that have ended.", "kind", "outcome")
_REQUEST_TIME = _histograms("cleave_request_seconds", "From arrival to the end, of requests that ended well.")
_TTFT = _histograms("cleave_first_token_seconds", "TTFT: from a request's arrival to its first token.")
_TTFT_STAGES = _histograms("cleave_first_token_stage_seconds", "The parts that add up to the TTFT.", "stage")
_ITL = _histograms("cleave_token_gap_seconds", "Inter-token latency: between two deliveries of a choice's tokens.")
_PROMPT_TOKENS = _counter("cleave_prompt_tokens_total", "Tokens of the prompts that were run.")
_CACHED_TOKENS = _counter("cleave_cached_tokens_total", "Prompt tokens that a prefix cache had.")
_REASONING_TOKENS = _counter("cleave_reasoning_tokens_total", "Thinking tokens of finished choices.")
_FORCED_REASONING = _counter("cleave_forced_thoughts_total", "Choices whose reasoning a budget ended.")
_RESUMES = _counter("cleave_resumes_total", "Times that a request was placed again after a failure.")
_SLOT_PREEMPTIONS = _counter("cleave_slot_preemptions_total", "Times that a request gave slots to another.")
_QUEUE_LENGTH = Gauge(
    "cleave_queue_length", "Requests that wait for a slot.", ["model"], registry=REGISTRIES["gateway"]
)


class Traffic:
    """One model's series."""

    def __init__(self, model: str) -> None:
        self._model = model
        self.request_time = _REQUEST_TIME.labels(model)
        self.ttft = _TTFT.labels(model)
        self.ttft_stages = {stage: _TTFT_STAGES.labels(model, stage) for stage in STAGES}
        self.itl = _ITL.labels(model)
        self.prompt_tokens = _PROMPT_TOKENS.labels(model)
        self.cached_tokens = _CACHED_TOKENS.labels(model)
        self.generated_tokens = 0  # no Counter, whose lock would be on the per-token path
        self.reasoning_tokens = _REASONING_TOKENS.labels(model)
        self.forced_reasoning = _FORCED_REASONING.labels(model)
        self.resumes = _RESUMES.labels(model)
        self.slot_preemptions = _SLOT_PREEMPTIONS.labels(model)
        self.queue_length = _QUEUE_LENGTH.labels(model)
        # A series that first appears at 1 has no rate, so those that alerts watch start at 0.
        for outcome in ("ok", "cancelled", "overloaded", "unavailable", "deadline_exceeded", "internal_error"):
            self.requests("generate", outcome)
            self.requests("embed", outcome)
        _GENERATED_TOKENS.models[model] = self

    def requests(self, kind: str, outcome: str) -> Counter:
        return _REQUESTS.labels(self._model, kind, outcome)


class _GeneratedTokens(Collector):
    def __init__(self) -> None:
        self.models: dict[str, Traffic] = {}
        REGISTRIES["gateway"].register(self)

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(
            "cleave_generated_tokens_total", "Tokens generated, reasoning included.", labels=["model"]
        )
        for model, traffic in self.models.copy().items():
            family.add_metric([model], traffic.generated_tokens)
        yield family


_GENERATED_TOKENS = _GeneratedTokens()
traffic_of = cache(Traffic)
