"""The gateway process: the HTTP and gRPC servers over one dispatcher, in one event loop."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Iterator

import uvicorn

from cleave.gateway import grpc_api
from cleave.gateway.access import Access
from cleave.gateway.dispatch import Dispatcher
from cleave.gateway.http.app import make_app
from cleave.gateway.images import check_image_decoder
from cleave.gateway.listeners import Tls, bind_grpc, bind_http, load_tls
from cleave.rpc.server import join_address
from cleave.settings import Settings
from cleave.telemetry.probes import VITALS

log = logging.getLogger(__name__)

# After the drain: how long clients get to read their last bytes.
_FLUSH_SECONDS = 2
# Longer than clients and load balancers keep an idle connection, so that we never close one as it is being reused.
_KEEP_ALIVE_SECONDS = 75


async def run(settings: Settings) -> None:
    check_image_decoder(settings)
    access, tls, dispatcher = Access(settings), load_tls(settings), Dispatcher(settings)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    with bind_http(settings) as listener:
        rpc = grpc_api.make_server(settings, dispatcher, access)
        grpc_address = join_address(settings.host, bind_grpc(rpc, settings, tls))
        url = f"{'https' if tls else 'http'}://{join_address(settings.host, listener.getsockname()[1])}"
        http = _HttpServer(_http_config(settings, dispatcher, access, tls))

        async with dispatcher, asyncio.TaskGroup() as tasks:
            await rpc.start()
            tasks.create_task(http.serve([listener]))
            log.info("The gateway is listening on %s (HTTP) and %s (gRPC)", url, grpc_address)
            dispatcher.advertise(url, grpc_address)
            try:
                with VITALS.serving(lambda: not stop.is_set()):
                    await stop.wait()
                    if settings.shutdown_delay:
                        dispatcher.leaving = True
                        await asyncio.sleep(settings.shutdown_delay)
                        # Sends GOAWAY, or clients would bring new calls over the connections that they have.
                        tasks.create_task(rpc.stop(settings.grace_period + _FLUSH_SECONDS))
                    await dispatcher.drain()
            finally:
                http.should_exit = True
                await rpc.stop(_FLUSH_SECONDS)


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would close its port at the first signal. It stays open through the drain, to answer 503."""
        yield


def _http_config(settings: Settings, dispatcher: Dispatcher, access: Access, tls: Tls | None) -> uvicorn.Config:
    return uvicorn.Config(
        make_app(settings, dispatcher, access),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
        ssl_context_factory=None if tls is None else lambda *_: tls.http,
    )
