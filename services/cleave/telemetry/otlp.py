"""All that touches the OpenTelemetry SDK. It reads the usual OTEL_* variables for sampling, headers and batching."""

import threading

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_LAST_EXPORT = 2.0  # seconds that a dead collector may hold up an exit


class Exporter:
    def __init__(self, url: str, service: str, instance: str) -> None:
        resource = Resource.create({"service.name": service, "service.instance.id": instance})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer("cleave")
        self._propagator = TraceContextTextMapPropagator()

    def start(self, name: str, parent: str, *, root: bool) -> tuple[trace.Span, str]:
        """The span and its `traceparent`. A parent that is malformed counts as none."""
        kind = trace.SpanKind.SERVER if root else trace.SpanKind.INTERNAL
        span = self._tracer.start_span(name, self._propagator.extract({"traceparent": parent}), kind)
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier, trace.set_span_in_context(span))
        return span, carrier.get("traceparent", "")

    def end(self, span: trace.Span, outcome: str) -> None:
        span.set_attribute("cleave.outcome", outcome)
        if outcome not in ("ok", "cancelled"):
            span.set_status(trace.StatusCode.ERROR, outcome)
        span.end()

    def close(self) -> None:
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_LAST_EXPORT)
