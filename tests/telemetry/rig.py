"""The five services started one by one, as pods are, with a collector for their traces."""

import contextlib
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.checkpoints import tiny_checkpoint
from tests.cluster.launch import CLEAVE, ClusterApi, Process, free_port, until
from tests.tokenizers import CHATML

KEY = "sk-not-to-be-recorded"


def thinking_checkpoint(folder):
    """Its template opens reasoning, which its random weights seldom close."""
    return tiny_checkpoint("llama", folder, chat_template=CHATML + "<think>\n", max_position_embeddings=8192)


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def __call__(self, name, **labels):
        found = [each.value for each in self.samples if each.name == name and labels.items() <= each.labels.items()]
        assert found, f"no {name} with {labels}"
        return sum(found)


class Service(Process):
    def __init__(self, role, *flags):
        self.port = free_port()
        command = [*CLEAVE, role, "--metrics-port", self.port, "--log-format", "json", "--log-level", "debug", *flags]
        super().__init__(command, env={"OTEL_BSP_SCHEDULE_DELAY": "100"})

    def probe(self, path):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{self.port}{path}", timeout=60, verify=False).status_code

    def scrape(self):
        return Scrape(httpx.get(f"http://127.0.0.1:{self.port}/metrics", timeout=60, verify=False).text)

    def records(self):
        return [json.loads(line) for line in self.log.split("\n")[:-1]]


class Gateway(Service, ClusterApi):
    def __init__(self, *flags):
        super().__init__("gateway", "--port", 0, "--api-key", KEY, *flags)

    def __enter__(self):
        url, self.grpc_address = self.wait_for(r"listening on (\S+) \(HTTP\) and (\S+) \(gRPC\)").groups()
        self.connect(url, KEY)
        return self


@dataclass
class Span:
    service: str
    name: str
    trace: str
    id: str
    parent: str
    failed: bool
    facts: dict


class Collector(ThreadingHTTPServer):
    """Takes OTLP over HTTP, and reads it with OpenTelemetry's own protobuf messages."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Export)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.received, self.spans = b"", []
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def trace_of(self, request_id, count):
        def arrived():
            spans = [span for span in self.spans if span.facts["cleave.request_id"] == request_id]
            return spans if len(spans) >= count else None

        return until(arrived, what=lambda: str(self.spans))


class _Export(BaseHTTPRequestHandler):
    def do_POST(self):
        assert (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf")
        body = self.rfile.read(int(self.headers["content-length"]))
        with self.server.lock:
            self.server.received += body
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                service = _facts(batch.resource)["service.name"].removeprefix("cleave-")
                for span in (span for scope in batch.scope_spans for span in scope.spans):
                    ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                    failed = span.status.code == span.status.STATUS_CODE_ERROR
                    self.server.spans.append(Span(service, span.name, *ids, failed, _facts(span)))
        self.send_response_only(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


def _facts(message):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in message.attributes}


class Rig(contextlib.ExitStack):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.services = {}
        self.collector = self.enter_context(Collector())
        self.flags = ("--otlp-traces-endpoint", self.collector.url, "--grace-period", 2)

    def start(self, role, *flags):
        self.services[role] = self.enter_context(Service(role, "--model", self.model, *self.flags, *flags))
        return self.services[role]
