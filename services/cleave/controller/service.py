"""The controller process: a round every interval, until SIGTERM."""

import asyncio
import contextlib
import logging
import secrets
import socket

from cleave.cluster.preflight import check_redis
from cleave.cluster.service import set_on_signal, wait_at_most
from cleave.cluster.store import Store, StoreUnreachable
from cleave.controller.api import ApiFailed, Kubernetes
from cleave.controller.election import Election
from cleave.controller.metrics import ScalerMetrics
from cleave.controller.policy import Policy
from cleave.controller.scaler import Scaler
from cleave.controller.settings import ControllerSettings
from cleave.telemetry.metrics import REGISTRIES
from cleave.telemetry.probes import VITALS, serve_probes

log = logging.getLogger(__name__)

_ROUNDS_PER_LEASE = 4


async def run(settings: ControllerSettings) -> None:
    policy, stop = Policy(settings), set_on_signal(asyncio.Event())
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(serve_probes("controller", settings.bind_host, settings.metrics_port))
        await check_redis(settings)
        store = Store(settings)
        stack.push_async_callback(store.close)
        term = _ROUNDS_PER_LEASE * settings.interval
        api = stack.enter_context(contextlib.closing(Kubernetes(settings.namespace, timeout=term / 2)))
        identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        election = Election(api, settings.lease, identity, term)
        scaler = Scaler(settings, policy, api, election)
        REGISTRIES["controller"].register(ScalerMetrics(scaler, election))
        stack.enter_context(VITALS.serving(lambda: election.informed))
        log.info("%s stands for the Lease %s", identity, settings.lease)

        while not stop.is_set():
            members = None
            with contextlib.suppress(StoreUnreachable):
                members = await store.members()
            await asyncio.to_thread(scaler.step, members)
            await wait_at_most(stop, settings.interval)
        with contextlib.suppress(ApiFailed):  # the Lease then runs out by itself
            election.resign()
