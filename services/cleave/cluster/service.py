"""The life of a member: listen, join, beat, drain and leave."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import socket
import time
from collections.abc import Awaitable, Callable

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from cleave.cluster.gate import may_replace_others
from cleave.cluster.store import Store, StoreUnreachable
from cleave.rpc import options
from cleave.rpc.secret import secret_tag
from cleave.rpc.server import listen
from cleave.settings import Settings
from cleave.telemetry.metrics import REGISTRIES, OwnLoad
from cleave.telemetry.probes import VITALS
from cleave.v1.cluster_pb2 import Load, Member, Peer

log = logging.getLogger(__name__)

BEAT_INTERVAL = 0.5  # seconds
_DRAIN_CHECK = 0.1  # seconds
_HAND_OVER = 3.0  # seconds; whoever stops a service leaves it more than this after its grace period


def new_member(role: str) -> Member:
    peer = Peer(id=f"{role}-{secrets.token_hex(4)}")
    return Member(peer=peer, role=role, host=socket.gethostname(), pid=os.getpid(), started=int(time.time()))


def set_on_signal(stop: asyncio.Event) -> asyncio.Event:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def wait_at_most(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def run_service(
    settings: Settings,
    member: Member,
    add: Callable[[grpc.aio.Server], None],
    load: Callable[[], Load],
    drain: asyncio.Event | None = None,
    hand_over: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Serves until SIGTERM, SIGINT or `drain`; then until no request is left or the grace period is over.

    If some are left then, and another member could carry them on, it stays to `hand_over`.
    """
    drain = set_on_signal(drain or asyncio.Event())
    member.model_key, member.deployment = settings.member_key(member.model_key), settings.deployment
    member.without_prefill = not settings.prefill
    server = grpc.aio.server(options=options.SERVER)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    add(server)
    async with contextlib.AsyncExitStack() as stack:
        store = Store(settings)
        stack.push_async_callback(store.close)
        member.peer.address, member.secret_tag = listen(server, settings), secret_tag(settings.cluster_secret)
        await server.start()
        stack.push_async_callback(server.stop, None)
        log.info("%s is listening on %s", member.peer.id, member.peer.address)

        heart = _Heart(store, member, load, gated=settings.metrics_port is not None)
        REGISTRIES[member.role].register(OwnLoad(member))
        stack.enter_context(VITALS.serving(lambda: not heart.gated and not drain.is_set()))
        while not drain.is_set():
            await heart.beat()
            await wait_at_most(drain, BEAT_INTERVAL)

        member.draining = True
        await checks.enter_graceful_shutdown()
        deadline = time.monotonic() + settings.grace_period
        await heart.beat()
        while load().requests and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_CHECK)
            await heart.beat()
        with contextlib.suppress(StoreUnreachable):
            if hand_over and load().requests and any(_stands_in(other, member) for other in await store.members()):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_HAND_OVER):  # within the life of its last heartbeat
                        await hand_over()
            await store.leave(member.peer.id)


def _stands_in(other: Member, member: Member) -> bool:
    return not other.draining and (other.role, other.fingerprint) == (member.role, member.fingerprint)


class _Heart:
    """Each beat says everything about the member, so a Redis that lost its state has it back after one."""

    def __init__(self, store: Store, member: Member, load: Callable[[], Load], *, gated: bool) -> None:
        self.gated = gated  # only the readiness probe waits for the gate: work comes at once
        self._version = b""
        self._store = store
        self._member = member
        self._load = load
        self._heard = True

    async def beat(self) -> None:
        self._member.load.CopyFrom(self._load())
        try:
            pulse = await self._store.beat(self._member)
            # An earlier release's gateways can use only its own members, so those must stay until they have gone.
            if self.gated and pulse.version != self._version and "gateway" not in await self._store.earlier_roles():
                self.gated = not may_replace_others(self._member, await self._store.members())
                self._version = pulse.version
        except StoreUnreachable as error:
            if self._heard:
                log.warning("Redis is unreachable, and work goes on without it: %s", error)
            self._heard = False
        else:
            if not self._heard:
                log.info("Redis is back")
            self._heard = True
