"""uvicorn, with a cap on connections and a deadline for everything that a client may leave undone."""

import asyncio
import contextlib
import math
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from cleave.settings import Settings

# Longer than clients and load balancers keep an idle connection, so that we never close one as it is being reused.
_KEEP_ALIVE_SECONDS = 75
_SWEEP_SECONDS = 0.5
_HEAD_BYTES = 64 << 10
_HEADERS = 256
_PIPELINED = 16


class _Connection(HttpToolsProtocol):
    """The deadline for a body is the intake's, which knows when the wait is for the budget and not for the client."""

    def __init__(self, server: "HttpServer", client: socket.socket) -> None:
        super().__init__(server.config, server.server_state, {})
        self.closed = asyncio.Event()
        self._socket = client
        self._settings = server.settings
        self._heard = server.heard
        self._head_due = time.monotonic() + self._settings.upload_timeout  # with the TLS handshake
        self._head_bytes = self._unsent = 0
        self._sent_at = time.monotonic()
        self._answering: RequestResponseCycle | None = None

    @property
    def busy(self) -> bool:
        """Whether it is the client that waits for us."""
        cycle = self._answering
        return cycle is not None and not (cycle.more_body or cycle.response_complete or self.flow.write_paused)

    def overdue(self, now: float) -> bool:
        unsent = self.transport.get_write_buffer_size() if self.transport and not self.closed.is_set() else 0
        if not self._unsent or unsent < self._unsent:
            self._sent_at = now
        self._unsent = unsent
        return now > min(self._head_due, self._sent_at + self._settings.send_timeout)

    def drop(self) -> None:
        if self.transport:
            self.transport.abort()
        else:  # in its TLS handshake
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def data_received(self, data: bytes) -> None:
        self._heard(self)
        if self.cycle is None or self.cycle.response_complete:  # also the rest of a body that was refused
            self._head_due = min(self._head_due, time.monotonic() + self._settings.upload_timeout)
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {_HEAD_BYTES} bytes.")

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= _HEADERS:
            raise OverflowError  # uvicorn answers 400, and closes
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= _PIPELINED:
            raise OverflowError
        self._head_due, self._head_bytes = math.inf, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if self.cycle.response_complete:  # the connection is idle again
            self._head_due = time.monotonic() + _KEEP_ALIVE_SECONDS
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self._answering is not None:
            self._answering.body = bytearray()
        if not self.pipeline and self.scope is not self.cycle.scope:  # the next request's headers have begun
            self._head_due = time.monotonic() + self._settings.upload_timeout
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        if (cycle := self._answering) and not cycle.response_complete:  # uvicorn tells only a pipeline's last request
            cycle.disconnected = True
            cycle.message_event.set()
        self.closed.set()
        super().connection_lost(exc)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)


class HttpServer(uvicorn.Server):
    """Accepts connections itself, so that those in their TLS handshake count too."""

    def __init__(self, app: ASGIApp, settings: Settings, tls: ssl.SSLContext | None, cap: int, flush: int) -> None:
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=flush,
        )
        super().__init__(config)
        self.settings = settings
        self._tls = tls
        self._cap = cap
        self._open: OrderedDict[_Connection, asyncio.Task[None]] = OrderedDict()  # the longest silent comes first

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would close its port at the first signal. It stays open through the drain, to answer 503."""
        yield

    async def serve_on(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        async with asyncio.TaskGroup() as tasks:
            chores = tasks.create_task(self._accept(listener)), tasks.create_task(self._sweep())
            await self.serve(sockets=[])
            for chore in chores:
                chore.cancel()

    async def _accept(self, listener: socket.socket) -> None:
        while not self.should_exit:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # the client has left already, or there is no file to spare
                await asyncio.sleep(0.01)
                continue
            if len(self._open) < self._cap or await self._make_room():
                connection = _Connection(self, client)
                self._open[connection] = asyncio.create_task(self._keep(connection, client))
            else:
                client.close()

    async def _keep(self, connection: _Connection, client: socket.socket) -> None:
        try:
            with contextlib.suppress(OSError):  # a handshake that failed
                await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, client, ssl=self._tls)
                await connection.closed.wait()
        finally:
            del self._open[connection]

    def heard(self, connection: _Connection) -> None:
        if connection in self._open:
            self._open.move_to_end(connection)

    async def _make_room(self) -> bool:
        """Closes the connection that has kept us waiting longest."""
        for _ in range(len(self._open)):
            connection, keeping = next(iter(self._open.items()))
            self._open.move_to_end(connection)
            if not connection.busy:
                connection.drop()
                await asyncio.wait([keeping], timeout=_SWEEP_SECONDS)
                return True
        return False

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            now = time.monotonic()
            for connection in [each for each in self._open if each.overdue(now)]:
                connection.drop()
