"""Runs a whole cluster on this host: starts each service, restarts what dies or freezes, and stops them in order."""

import asyncio
import contextlib
import logging
import math
import signal
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from cleave.cli.child import Child, redis_command
from cleave.cli.stall import STALLED_AFTER
from cleave.cli.version import Services, Version
from cleave.cluster.store import Store, StoreUnreachable
from cleave.errors import StartupError
from cleave.settings import WORKERS, Settings
from cleave.v1.cluster_pb2 import Member

log = logging.getLogger(__name__)

REDIS_WAIT = 15.0  # seconds
_CHECK_EVERY = 1.0  # seconds
_FROZEN_AFTER = 8  # checks in a row; counted, not timed, so that a laptop's sleep kills nothing
_STOP_MARGIN = 5.0  # seconds past the grace period
_ECHO = 0.1  # seconds within which a second Ctrl-C is the first, passed on by a parent such as `timeout`
_STILL_STARTING_EVERY = 15.0  # seconds


class Launcher:
    def __init__(self, settings: Settings, models: Mapping[Version, Services], folder: Path) -> None:
        """`settings` are the gateway's. `folder` is private and goes with the launcher."""
        self._redis: list[Child] = []
        if settings.redis_url is None:
            path = folder / "redis.sock"
            self._redis.append(Child("redis", settings, redis_command(path)))
            settings = settings.changed(redis_url=f"unix://{quote(str(path))}", redis_password=None)
        self._settings = settings
        self._gateway = Child("gateway", settings)
        self._models = {version: self._children(services) for version, services in models.items()}
        self._store = Store(settings)
        self._ready = False
        self._stop = asyncio.Event()
        self._hurry = asyncio.Event()
        self._failure: BaseException | None = None
        self._signalled_at = math.inf
        self._tasks: set[asyncio.Task[None]] = set()
        self._keepers: dict[Child, asyncio.Task[None]] = {}

    @property
    def _services(self) -> list[Child]:
        return [self._gateway, *(child for children in self._models.values() for child in children)]

    async def run(self, announce: Callable[[Member], None]) -> None:
        """Returns after a signal. `announce` gets the gateway once every service has joined."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, self._signalled, number)
        starting = [self._spawn(work) for work in (self._start_up(announce), *map(self._move_when_lost, self._models))]
        try:
            await self._stop.wait()
            for task in starting:
                task.cancel()
            if self._failure is not None:
                raise self._failure
        finally:
            if self._ready:
                await self._drain()
            for task in self._tasks:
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

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The first task that fails stops the cluster."""

        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._failure = self._failure or error
                self._stop.set()

        task = asyncio.create_task(work)
        task.add_done_callback(done)
        self._tasks.add(task)
        return task

    def _children(self, services: Services) -> list[Child]:
        cluster = self._settings.model_dump(include={"redis_url", "redis_password", "cluster_secret"})
        return [Child(role, own.changed(**cluster)) for role, own in services]

    def _version_of(self, child: Child) -> Version | None:
        return next((version for version, children in self._models.items() if child in children), None)

    def _label(self, child: Child) -> str:
        version = self._version_of(child)
        return f"{version.name}: " if version and len(self._models) > 1 else ""

    def _start(self, children: Sequence[Child]) -> None:
        self._keepers |= {child: self._spawn(self._keep(child)) for child in children}

    async def _start_up(self, announce: Callable[[Member], None]) -> None:
        self._start(self._redis)
        await self._members()
        self._start(self._services)
        self._spawn(self._watch())
        for version in self._models:
            self._spawn(version.watch())
        reported = time.monotonic()
        while True:
            await asyncio.sleep(0.1)
            joined = self._match(await self._members())
            waiting = [self._label(child) + child.role for child in self._services if child not in joined]
            if not waiting and (gateway := joined[self._gateway]).http_url:
                break
            if time.monotonic() - reported > _STILL_STARTING_EVERY:
                reported = time.monotonic()
                log.info("Still starting: %s", ", ".join(waiting))
        port, grpc_port = (urlsplit(url).port for url in (gateway.http_url, f"//{gateway.peer.address}"))
        # A restarted gateway comes back where clients know it, even on ports that were chosen freely.
        self._gateway.settings = self._gateway.settings.changed(port=port, grpc_port=grpc_port)
        self._ready = True
        announce(gateway)

    async def _members(self) -> list[Member]:
        deadline = time.monotonic() + REDIS_WAIT
        while True:
            try:
                return await self._store.members()
            except StoreUnreachable as error:
                if time.monotonic() > deadline:
                    raise StartupError(f"Redis cannot be used: {error}") from error
                await asyncio.sleep(0.05)

    async def _keep(self, child: Child) -> None:
        """Once the cluster is ready, no number of failures stops it: the other models go on serving."""
        version, label = self._version_of(child), self._label(child)
        while version is None or await version.check(weights=child.role in WORKERS):
            said = await child.run()
            said = version.in_users_terms(said) if version else said
            if not self._ready:
                raise StartupError(
                    label + (said or f"The {child.role} (pid {child.pid}) did not start: it {child.ending}.")
                )
            log.warning("%sThe %s (pid %s) %s; restarting it. %s", label, child.role, child.pid, child.ending, said)
            await self._forget(child)
            await asyncio.sleep(child.restart_delay())

    async def _forget(self, child: Child) -> None:
        if child.member_id:
            with contextlib.suppress(StoreUnreachable):
                await self._store.lose(child.member_id)

    def _match(self, members: list[Member]) -> dict[Child, Member]:
        own = {(member.host, member.pid): member for member in members}
        joined = {child: own[child.host, child.pid] for child in self._services if (child.host, child.pid) in own}
        for child, member in joined.items():
            if not child.member_id and child.role in WORKERS and (version := self._version_of(child)):
                self._spawn(self._check_loaded(version))
            child.member_id = member.peer.id
        return joined

    async def _check_loaded(self, version: Version) -> None:
        """A worker whose weights were rewritten while it read them may hold some of each version."""
        await version.check(weights=True)

    async def _watch(self) -> None:
        """Kills what has stopped beating, or hangs before its first beat."""
        while True:
            await asyncio.sleep(_CHECK_EVERY)
            try:
                joined = self._match(await self._store.members())
            except StoreUnreachable:
                silent = {*self._redis, *(child for child in self._services if child.suspended)}
            else:
                absent = [child for child in self._services if child not in joined]
                silent = {child for child in absent if child.member_id or child.suspended}
                for child in absent:
                    if child not in silent and child.stalled():
                        child.kill(f"hung, with no computing, reading or writing for {STALLED_AFTER} s")
                for version, children in self._models.items():
                    if not {self._gateway, *children}.intersection(absent):
                        version.served()
            for child in (*self._services, *self._redis):
                child.silent_checks = child.silent_checks + 1 if child in silent else 0
                if child.silent_checks == _FROZEN_AFTER:
                    child.kill("froze")

    async def _move_when_lost(self, version: Version) -> None:
        """The gateway and the other models stay, so requests wait for the new version as for any restart."""
        while True:
            await version.lost.wait()
            self._models[version] = self._children(await version.move(partial(self._retire_model, version)))
            self._start(self._models[version])

    async def _retire_model(self, version: Version) -> None:
        await self._retire(self._models[version], self._settings.grace_period + _STOP_MARGIN)
        for child in self._models[version]:
            await self._forget(child)

    async def _drain(self) -> None:
        """The gateway goes first. Until it has gone, its requests need the others, restarts included."""
        log.info("Stopping: requests get %g s to finish. Ctrl-C again stops at once.", self._settings.grace_period)
        await self._retire([self._gateway], self._settings.shutdown_delay + self._settings.grace_period + _STOP_MARGIN)
        await self._retire(self._services[1:], _STOP_MARGIN)

    async def _retire(self, children: Sequence[Child], patience: float) -> None:
        """Asks them to end, and kills those that have not in time."""
        for child in children:
            if keeper := self._keepers.pop(child, None):
                keeper.cancel()
            child.send(signal.SIGTERM)
            child.send(signal.SIGCONT)
        deadline = time.monotonic() + patience
        while any(child.running for child in children):
            if self._hurry.is_set() or time.monotonic() > deadline:
                for child in children:
                    child.send(signal.SIGKILL)
            await asyncio.sleep(0.02)
        for child in children:
            await child.wait()
