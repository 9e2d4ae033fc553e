"""Runs a whole cluster on this host: starts each service, restarts what dies or freezes, and stops them in order."""

import asyncio
import contextlib
import logging
import math
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import quote, urlsplit

from cleave.cli.child import Child
from cleave.errors import StartupError
from cleave.scheduler.store import Store, StoreDenied, StoreUnreachable
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Member

log = logging.getLogger(__name__)

_CHECK_EVERY = 1.0  # seconds
_FROZEN_AFTER = 8  # checks in a row; counted, not timed, so that a laptop's sleep kills nothing
_REDIS_WAIT = 15.0  # seconds
_STOP_MARGIN = 5.0  # seconds past the grace period
_ECHO = 0.1  # seconds within which a second Ctrl-C is the first, passed on by a parent such as `timeout`
_STILL_STARTING_EVERY = 15.0  # seconds


class Launcher:
    def __init__(self, settings: Settings, services: Sequence[tuple[str, Settings]], folder: Path) -> None:
        """A service is a role and its settings. `folder` is private and goes with the launcher."""
        self._redis: list[Child] = []
        if settings.redis_url is None:
            path = folder / "redis.sock"
            self._redis.append(Child("redis", settings, _redis_command(path)))
            settings = settings.changed(redis_url=f"unix://{quote(str(path))}")
        self._services = [Child(role, own.changed(redis_url=settings.redis_url)) for role, own in services]
        self._settings = settings
        self._store = Store(settings)
        self._ready = False
        self._stop = asyncio.Event()
        self._hurry = asyncio.Event()
        self._failure: StartupError | None = None
        self._signalled_at = math.inf
        self._keepers: dict[Child, asyncio.Task[None]] = {}

    async def run(self, announce: Callable[[Member], None]) -> None:
        """Returns after a signal. `announce` gets the gateway once every service has joined."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self._signalled, number)
        supervision = asyncio.create_task(self._supervise(announce))
        supervision.add_done_callback(lambda _: self._stop.set())
        try:
            await self._stop.wait()
            if supervision.done():
                supervision.result()
            if self._failure is not None:
                raise self._failure
        finally:
            if self._ready:
                await self._drain()
            for task in (supervision, *self._keepers.values()):
                task.cancel()
            for child in (*self._services, *self._redis):
                child.send(signal.SIGKILL)
                await child.wait()
            await self._store.close()

    def _signalled(self, number: int) -> None:
        """Only Ctrl-C hurries. SIGTERM to a process group comes twice under make, which passes it on."""
        self._signalled_at = min(self._signalled_at, time.monotonic())
        if number == signal.SIGINT and time.monotonic() > self._signalled_at + _ECHO:
            self._hurry.set()
        self._stop.set()

    async def _supervise(self, announce: Callable[[Member], None]) -> None:
        self._start(self._redis)
        await self._wait_for_redis()
        self._start(self._services)
        announce(await self._wait_for_services())
        self._ready = True
        while True:
            await asyncio.sleep(_CHECK_EVERY)
            await self._check()

    def _start(self, children: Sequence[Child]) -> None:
        self._keepers |= {child: asyncio.create_task(self._keep(child)) for child in children}

    async def _keep(self, child: Child) -> None:
        while True:
            child.start()
            said = await child.ended()
            if not self._ready:
                self._failure = self._failure or StartupError(said or _died_starting(child))
                self._stop.set()
                return
            log.warning("The %s (pid %s) %s; restarting it. %s", child.role, child.pid, child.how_it_ended(), said)
            if child.member_id:
                with contextlib.suppress(StoreUnreachable):
                    await self._store.leave(child.member_id)
            await asyncio.sleep(child.restart_delay())

    async def _wait_for_redis(self) -> None:
        deadline = time.monotonic() + _REDIS_WAIT
        while True:
            try:
                await self._store.members()
                return
            except StoreUnreachable as error:
                if isinstance(error, StoreDenied) or time.monotonic() > deadline:
                    raise StartupError(f"Redis cannot be used: {error}") from error
                await asyncio.sleep(0.05)

    async def _wait_for_services(self) -> Member:
        reported = time.monotonic()
        while True:
            await asyncio.sleep(0.1)
            with contextlib.suppress(StoreUnreachable):
                joined = self._match(await self._store.members())
                waiting = [child.role for child in self._services if child not in joined]
                gateway = next((member for member in joined.values() if member.http_url), None)
                if gateway is not None and not waiting:
                    port, grpc_port = (urlsplit(url).port for url in (gateway.http_url, f"//{gateway.peer.address}"))
                    # A restarted gateway comes back where clients know it, even on ports that were chosen freely.
                    for child in self._services:
                        child.settings = child.settings.changed(port=port, grpc_port=grpc_port)
                    return gateway
                if time.monotonic() - reported > _STILL_STARTING_EVERY:
                    reported = time.monotonic()
                    log.info("Still starting: %s", ", ".join(waiting))

    def _match(self, members: list[Member]) -> dict[Child, Member]:
        own = {(member.host, member.pid): member for member in members}
        joined = {child: own[child.host, child.pid] for child in self._services if (child.host, child.pid) in own}
        for child, member in joined.items():
            child.member_id = member.peer.id
        return joined

    async def _check(self) -> None:
        """Kills what has stopped beating, so that it is restarted."""
        try:
            joined = self._match(await self._store.members())
            silent = {child for child in self._services if child not in joined and (child.member_id or child.suspended)}
        except StoreUnreachable:
            silent = {*self._redis, *(child for child in self._services if child.suspended)}
        for child in (*self._services, *self._redis):
            child.silent_checks = child.silent_checks + 1 if child in silent else 0
            if child.silent_checks == _FROZEN_AFTER and child.running:
                log.warning("The %s (pid %s) is frozen; killing it", child.role, child.pid)
                child.send(signal.SIGKILL)

    async def _drain(self) -> None:
        """The gateway goes first. Until it has gone, its requests need the others, restarts included."""
        log.info("Stopping: requests get %g s to finish. Ctrl-C again stops at once.", self._settings.grace_period)
        gateways = [child for child in self._services if child.role == "gateway"]
        await self._retire(gateways, self._settings.shutdown_delay + self._settings.grace_period + _STOP_MARGIN)
        await self._retire([child for child in self._services if child not in gateways], _STOP_MARGIN)

    async def _retire(self, children: Sequence[Child], patience: float) -> None:
        """Asks them to end, and kills those that have not in time."""
        for child in children:
            self._keepers[child].cancel()
            child.send(signal.SIGTERM)
            child.send(signal.SIGCONT)
        deadline = time.monotonic() + patience
        while any(child.running for child in children):
            if self._hurry.is_set() or time.monotonic() > deadline:
                for child in children:
                    child.send(signal.SIGKILL)
            await asyncio.sleep(0.02)


def _redis_command(socket: Path) -> list[str]:
    if server := shutil.which("redis-server") or shutil.which("redis-server", path=Path(sys.executable).parent):
        quiet = ["--save", "", "--dir", str(socket.parent), "--logfile", "/dev/null"]
        return [server, "--port", "0", "--unixsocket", str(socket), "--unixsocketperm", "600", *quiet]
    log.info("No redis-server on PATH: using an embedded Redis, which is slower.")
    return [sys.executable, "-P", "-m", "cleave.scheduler.embedded", str(socket)]


def _died_starting(child: Child) -> str:
    message = f"The {child.role} {child.how_it_ended()} while starting."
    return message + (" The machine may be out of memory." if "SIGKILL" in message else "")
