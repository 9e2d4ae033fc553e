"""OpenTelemetry spans, joined across services by the W3C `traceparent` that jobs carry.

The SDK is imported only when there is a collector. Without one, a span does nothing but pass its parent on.
"""

import logging
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Self
from urllib.parse import urlsplit

from cleave.errors import CleaveError, StartupError
from cleave.v1.job_pb2 import Choice, Job

if TYPE_CHECKING:
    from cleave.telemetry.otlp import Exporter

log = logging.getLogger(__name__)

# The `traceparent` that the client of the request in hand has sent.
CALLER: ContextVar[str] = ContextVar("caller", default="")

_exporter: "Exporter | None" = None


@contextmanager
def export_traces(role: str, endpoint: str | None) -> Iterator[None]:
    global _exporter
    if not endpoint:
        yield
        return
    url = _traces_url(endpoint)
    from cleave.telemetry.otlp import Exporter

    _exporter = exporter = Exporter(url, f"cleave-{role}", f"{socket.gethostname()}:{os.getpid()}")
    try:
        yield
    finally:
        _exporter = None
        exporter.close()


def _traces_url(endpoint: str) -> str:
    try:
        url = urlsplit(endpoint)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return endpoint if url.path.strip("/") else url._replace(path="/v1/traces").geturl()
    except ValueError:
        pass
    raise StartupError("--otlp-traces-endpoint must be an OTLP/HTTP URL, such as http://collector:4318.")


def outcome_of(error: BaseException | None) -> str:
    """A word from a fixed list. An error's message may quote the request, so it is never recorded."""
    if error is None:
        return "ok"
    if isinstance(error, CleaveError):
        return error.code
    return CleaveError.code if isinstance(error, Exception) else "cancelled"


class Span:
    """One service's part in a request. Only a `root` may begin a trace; other spans need a parent."""

    __slots__ = ("_span", "traceparent")

    def __init__(self, name: str, parent: str, request_id: str, *, root: bool = False) -> None:
        # For the spans below it. A client's header goes no further until the SDK has checked it.
        self.traceparent = "" if root else parent
        self._span = None
        if _exporter is not None and (parent or root):
            self._span, self.traceparent = _exporter.start(name, parent, root=root)
            self.note(request_id=request_id)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("Request %s: %s", request_id, name, extra={"request_id": request_id})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.end(outcome_of(error))

    @property
    def trace_id(self) -> str | None:
        return self.traceparent.split("-")[1] if self.traceparent else None

    def note(self, **facts: str | int | float) -> None:
        if self._span is not None:
            self._span.set_attributes({f"cleave.{name}": value for name, value in facts.items()})

    def end(self, outcome: str) -> None:
        """Only the first call counts."""
        span, self._span = self._span, None
        if span is not None and _exporter is not None:
            _exporter.end(span, outcome)


class LinkSpans:
    """A span for each job on a link, which lasts until the last of the job's streams has ended."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._open: dict[int, tuple[Span, set[int]]] = {}

    def begin(self, job: Job, choices: Sequence[Choice]) -> None:
        """Makes the new span the parent of whatever the job meets further on."""
        span = Span(self._name, job.traceparent, job.request_id)
        if span.traceparent != job.traceparent:
            job.traceparent = span.traceparent
            span.note(choices=len(choices), replayed_tokens=sum(len(choice.token_ids) for choice in choices))
            streams = {choice.stream for choice in choices}
            self._open.update(dict.fromkeys(streams, (span, streams)))

    def end(self, stream: int, outcome: str) -> None:
        if stream in self._open:
            span, streams = self._open.pop(stream)
            streams.remove(stream)
            if not streams or outcome not in ("ok", "cancelled"):
                span.end(outcome)
