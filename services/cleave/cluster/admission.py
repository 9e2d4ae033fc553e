"""A gateway's side of scheduling: keeps its account and its roster in step with Redis, and carries on without it."""

import asyncio
import contextlib
import logging
import time
from typing import Self

from fakeredis import FakeAsyncRedis, FakeServer

from cleave.cluster.account import Account
from cleave.cluster.roster import Roster
from cleave.cluster.service import BEAT_INTERVAL, wait_at_most
from cleave.cluster.store import Store, StoreUnreachable
from cleave.rpc.secret import secret_tag
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Member

log = logging.getLogger(__name__)

# After Redis was lost, members and other gateways get this long to come back before it is believed again.
_SETTLING = 3 * BEAT_INTERVAL
_FOR_EVER = 1e9  # seconds


class Admission:
    """While Redis is away, the same script runs in this process, on the last known members and this account alone."""

    def __init__(self, settings: Settings, member: Member) -> None:
        member.secret_tag = secret_tag(settings.cluster_secret)
        self._due = asyncio.Event()  # an exchange is
        self.roster = Roster(settings, member.secret_tag)
        self.account = Account(settings, member, self.roster, self._due.set)
        self._settings = settings
        self._member = member
        self._redis = Store(settings)
        self._stand_in: Store | None = None
        self._online = False
        self._settled_at: float | None = 0.0
        self._epoch = self._version = b""
        self._beat_now = asyncio.Event()
        self._changed = asyncio.Event()
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def __aenter__(self) -> Self:
        await self._beat()
        work = {"beating": self._keep_beating(), "exchanging": self._keep_exchanging(), "listening": self._listen()}
        self._tasks = {name: asyncio.create_task(each) for name, each in work.items()}
        return self

    async def __aexit__(self, *_: object) -> None:
        # More than once: on Python 3.11, a call to Redis can swallow a cancellation.
        while running := [task for task in self._tasks.values() if task.cancel()]:
            await asyncio.wait(running, timeout=0.1)
        with contextlib.suppress(StoreUnreachable):
            await self._redis.leave(self._member.peer.id)
        await self._redis.close()

    def announce(self) -> None:
        """Sends a heartbeat at once."""
        self._beat_now.set()

    async def members(self) -> list[Member]:
        if self._online:
            with contextlib.suppress(StoreUnreachable):
                return await self._redis.members()
        return self.roster.members

    async def earlier_roles(self) -> set[str]:
        """While Redis is away, none is known."""
        with contextlib.suppress(StoreUnreachable):
            return await self._redis.earlier_roles()
        return set()

    async def change(self) -> None:
        """Returns at the next heartbeat, which comes at once when a member joins or leaves."""
        await self._changed.wait()

    async def _keep_exchanging(self) -> None:
        """One call at a time, with all that has changed since the last."""
        told: Store | None = None  # the store that has the account as of `turn`
        turn = 0
        while True:
            await self._due.wait()
            self._due.clear()
            turn += 1
            store = self._redis if self._online else await self._local_store()
            changes, whole = self.account.take_changes(), store is not told
            changes, told = self.account.statement(waiting=True) if whole else changes, None
            try:
                events = await store.exchange(
                    self._member.peer.id, turn, changes, self.roster.failures.suspects(), whole=whole
                )
            except StoreUnreachable as error:
                self._go_offline(error)
                if store is self._redis:
                    self._due.set()
                continue
            if events is None:
                self._due.set()
                continue
            told = store
            for event in events:
                self.account.apply(event)
            self.account.delivered()

    async def _local_store(self) -> Store:
        if (store := self._stand_in) is None:
            store = Store(self._settings, FakeAsyncRedis(server=FakeServer()))
            for member in (*self.roster.members, self._member):
                await store.beat(member, _FOR_EVER)
                await asyncio.sleep(0)  # its calls never yield
            self._stand_in = store
        return store

    def _go_offline(self, error: StoreUnreachable) -> None:
        if self._settled_at is not None:
            log.warning("Redis is unreachable; placing from the last known members: %s", error)
        self._online, self._settled_at = False, None

    async def _keep_beating(self) -> None:
        while True:
            await wait_at_most(self._beat_now, BEAT_INTERVAL)
            self._beat_now.clear()
            await self._beat()

    async def _beat(self) -> None:
        try:
            await self._synchronize()
        except StoreUnreachable as error:
            self._go_offline(error)
        self.roster.report_problems()
        self.account.review()
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def _synchronize(self) -> None:
        pulse = await self._redis.beat(self._member)
        if self._settled_at is None or self._epoch not in (b"", pulse.epoch):
            self._online, self._settled_at = False, time.monotonic() + _SETTLING
            if listening := self._tasks.get("listening"):  # it may hang on a frozen master that has been replaced
                listening.cancel()
                self._tasks["listening"] = asyncio.create_task(self._listen())
        self._epoch = pulse.epoch
        if time.monotonic() < self._settled_at:
            # So that other gateways, which may settle sooner, find these slots taken.
            await self._redis.exchange(self._member.peer.id, 0, self.account.statement(waiting=False), whole=True)
        elif pulse.version != self._version or not self._online:
            self.roster.replace(await self._redis.members(), await self._redis.lost())
            self._version, self._stand_in, self._online = pulse.version, None, self._settled_at is not None

    async def _listen(self) -> None:
        while True:
            with contextlib.suppress(StoreUnreachable):
                async for of_members in self._redis.news(self._member.peer.id):
                    (self._beat_now if of_members else self._due).set()
            await asyncio.sleep(BEAT_INTERVAL)
