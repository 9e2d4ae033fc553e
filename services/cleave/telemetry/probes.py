"""The port for Kubernetes and Prometheus. It has threads of its own, so it answers while a model loads."""

import asyncio
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

from prometheus_client import generate_latest
from prometheus_client.registry import Collector

from cleave.errors import StartupError
from cleave.telemetry.metrics import CONTENT_TYPE, REGISTRIES, OfModel

_TICKS_TO_WEDGED = 10
_PLAIN = "text/plain; charset=utf-8"


class Vitals:
    """What the probes say. Until a service is `serving` it is live and not ready."""

    def __init__(self, tick: float = 1.0) -> None:
        self.ready: Callable[[], bool] = lambda: False
        self._tick = tick  # seconds
        self._ticked: float | None = None

    def live(self) -> bool:
        ticked = self._ticked
        return ticked is None or time.monotonic() - ticked < self._tick * _TICKS_TO_WEDGED

    @contextmanager
    def serving(self, ready: Callable[[], bool]) -> Iterator[None]:
        """Watches the running event loop. `ready` is called from other threads."""
        timer: asyncio.TimerHandle

        def tick() -> None:
            nonlocal timer
            self._ticked = time.monotonic()
            timer = asyncio.get_running_loop().call_later(self._tick, tick)

        tick()
        self.ready = ready
        try:
            yield
        finally:
            timer.cancel()
            self.ready, self._ticked = lambda: False, None


VITALS = Vitals()


@contextmanager
def serve_probes(role: str, host: str, port: int | None, vitals: Vitals = VITALS, model: str = "") -> Iterator[None]:
    """Serves /live, /health and the role's /metrics, unless `port` is None."""
    if port is None:
        yield
        return
    try:
        server = _Server(host, port, OfModel(REGISTRIES[role], model) if model else REGISTRIES[role], vitals)
    except OSError as error:
        raise StartupError(
            f"Cannot listen on port {port} of {host}: {error.strerror}. Check --bind-host and --metrics-port."
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, registry: Collector, vitals: Vitals) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.registry = registry
        self.vitals = vitals
        super().__init__((host, port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10  # seconds that a silent client keeps its thread

    def handle(self) -> None:
        with suppress(ConnectionError):  # a prober that has given up
            super().handle()

    def do_GET(self) -> None:
        status, kind, body = self._answer(self.path.partition("?")[0])
        self.send_response_only(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """Probes come every few seconds."""

    def _answer(self, path: str) -> tuple[int, str, bytes]:
        vitals = self.server.vitals
        if path == "/metrics":
            return 200, CONTENT_TYPE, generate_latest(self.server.registry)
        if path not in ("/live", "/health"):
            return 404, _PLAIN, b"This port has /metrics, /health and /live.\n"
        if not vitals.live():
            return 503, _PLAIN, b"The event loop is stuck.\n"
        if path == "/health" and not vitals.ready():
            return 503, _PLAIN, b"Starting, waiting for the other services of this model, or shutting down.\n"
        return 200, _PLAIN, b"ok\n"
