"""The gateway process: the HTTP and gRPC servers over one dispatcher, in one event loop."""

import asyncio
import gc
import ipaddress
import logging

from cleave.cluster.service import set_on_signal
from cleave.gateway import grpc_api
from cleave.gateway.access import Access
from cleave.gateway.budget import Budget, Threads
from cleave.gateway.dispatch import Dispatcher
from cleave.gateway.http.app import make_app
from cleave.gateway.http.intake import Intake
from cleave.gateway.http.server import HttpServer
from cleave.gateway.http.sites import Sites
from cleave.gateway.images import check_image_decoder
from cleave.gateway.listeners import bind_grpc, bind_http, connection_cap, load_tls
from cleave.rpc.server import join_address
from cleave.settings import Settings
from cleave.telemetry.probes import VITALS

log = logging.getLogger(__name__)

# After the drain: how long clients get to read their last bytes.
_FLUSH_SECONDS = 2


async def run(settings: Settings) -> None:
    check_image_decoder(settings)
    access, tls, dispatcher = Access(settings), load_tls(settings), Dispatcher(settings)
    budget, cap = Budget(settings, access.callers), connection_cap(settings)
    asyncio.get_running_loop().set_default_executor(Threads())
    stop = set_on_signal(asyncio.Event())

    with bind_http(settings) as listener:
        rpc = grpc_api.make_server(settings, dispatcher, access, budget, cap)
        grpc_address = join_address(settings.host, bind_grpc(rpc, settings, tls))
        url = f"{'https' if tls else 'http'}://{join_address(settings.host, listener.getsockname()[1])}"
        sites = Sites(settings, loopback=ipaddress.ip_address(listener.getsockname()[0]).is_loopback)
        app = make_app(settings, dispatcher, access, sites, Intake(settings, budget, cap))
        http = HttpServer(app, settings, tls.http if tls else None, cap, _FLUSH_SECONDS)
        gc.freeze()  # the budget collects garbage, which is quick only if it passes over what was imported

        async with dispatcher, asyncio.TaskGroup() as tasks:
            await rpc.start()
            tasks.create_task(http.serve_on(listener))
            log.info("The gateway is listening on %s (HTTP) and %s (gRPC)", url, grpc_address)
            dispatcher.advertise(url, grpc_address)
            turn = tasks.create_task(dispatcher.await_turn())
            try:
                with VITALS.serving(lambda: turn.done() and not stop.is_set()):
                    await stop.wait()
                    turn.cancel()
                    if settings.shutdown_delay:
                        dispatcher.leaving = True
                        await asyncio.sleep(settings.shutdown_delay)
                        # Sends GOAWAY, or clients would bring new calls over the connections that they have.
                        tasks.create_task(rpc.stop(settings.grace_period + _FLUSH_SECONDS))
                    await dispatcher.drain()
            finally:
                http.should_exit = True
                await rpc.stop(_FLUSH_SECONDS)
