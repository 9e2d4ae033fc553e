"""A gateway's side of scheduling. Its own tickets are the truth, from which Redis is put right."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Coroutine, Iterator
from typing import Any, Self

from cleave.errors import Overloaded, Unavailable
from cleave.scheduler.roster import Roster
from cleave.scheduler.service import BEAT_INTERVAL, check_credentials
from cleave.scheduler.store import Store, StoreUnreachable
from cleave.scheduler.ticket import NEVER_REFUSED, Need, Placement, Ticket, Verdict
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Member

log = logging.getLogger(__name__)

# After Redis was lost, members and other gateways get this long to come back before it is believed again.
_SETTLING = 3 * BEAT_INTERVAL


class Scheduler:
    def __init__(self, settings: Settings, member: Member) -> None:
        self.roster = Roster()
        self._settings = settings
        self._member = member
        self._store = Store(settings)
        self._tickets: dict[str, Ticket] = {}  # queued or admitted
        self._asking: Ticket | None = None  # its wake-up can overtake the answer that it is queued
        self._last_arrival = 0
        # One call at a time, so that Redis sees this gateway's changes in order and their count can be checked.
        self._turn = asyncio.Lock()
        self._released: list[Ticket] = []
        self._online = False
        self._settled_at: float | None = 0.0
        self._epoch = self._version = b""
        self._beat_now = asyncio.Event()
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._listener: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        await check_credentials(self._store)
        await self._beat()
        self._spawn(self._keep_beating())
        self._listener = self._spawn(self._listen())
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        with contextlib.suppress(StoreUnreachable):
            await self._store.leave(self._member.peer.id)
        await self._store.close()

    def announce(self) -> None:
        """Sends a heartbeat at once."""
        self._beat_now.set()

    async def members(self) -> list[Member]:
        if self._online:
            with contextlib.suppress(StoreUnreachable):
                return await self._store.members()
        return self.roster.members

    async def change(self) -> None:
        """Returns at the next heartbeat, which comes at once when a member joins or leaves."""
        await self._changed.wait()

    @contextlib.contextmanager
    def ticket(self, weight: int, priority: int, *, refusable: bool = True) -> Iterator[Ticket]:
        self._last_arrival = max(self._last_arrival + 1, time.time_ns() // 1000)
        name = f"{self._last_arrival:014x}@{self._member.peer.id}"
        ticket = Ticket(name, weight, priority, self._settings.max_queued_requests if refusable else NEVER_REFUSED)
        try:
            yield ticket
        finally:
            if self._tickets.pop(name, None):
                if not self._released:
                    self._spawn(self._release())
                self._released.append(ticket)
                self._wake_first()

    async def place(self, ticket: Ticket, need: Need) -> Placement | None:
        """Waits in the queue for a slot, then chooses members. None: a service that is needed has no member."""
        if need.workers != "decode" and not self._settings.prefill:
            raise Unavailable("Embeddings and pictures need a prefill worker, and this cluster has --prefill 0.")
        deadline = asyncio.get_running_loop().time() + self._settings.queue_timeout if ticket.refusable else None
        while True:
            ticket.woken.clear()
            verdict = await self._ask(ticket, need)
            if verdict is Verdict.FULL:
                raise Overloaded("The server's queue is full. Try again shortly.")
            if verdict is not Verdict.QUEUED:
                return verdict if isinstance(verdict, Placement) else None
            try:
                async with asyncio.timeout_at(deadline):
                    await ticket.woken.wait()
            except TimeoutError:
                raise Overloaded(f"No slot came free in {self._settings.queue_timeout:g} seconds.") from None

    async def _ask(self, ticket: Ticket, need: Need) -> Placement | Verdict:
        if self._online:
            async with self._turn:
                if self._online:
                    try:
                        await self._send_releases()
                        self._asking = ticket
                        return self._record(ticket, need, await self._store.place(ticket, need, self.roster.suspects()))
                    except StoreUnreachable as error:
                        self._go_offline(error)
        verdict = self._record(ticket, need, self._decide_alone(ticket, need))
        if ticket.admitted:
            self._wake_first()
        return verdict

    def _record(self, ticket: Ticket, need: Need, verdict: Placement | Verdict) -> Placement | Verdict:
        if verdict is not Verdict.FULL:
            self._tickets[ticket.name] = ticket
            ticket.admitted = verdict is not Verdict.QUEUED
            ticket.parked = verdict is Verdict.NOBODY and need.workers != "decode"
            ticket.placement = verdict if isinstance(verdict, Placement) else Placement()
        return verdict

    def _decide_alone(self, ticket: Ticket, need: Need) -> Placement | Verdict:
        admitted = [other for other in self._tickets.values() if other.admitted and other is not ticket]
        if not ticket.admitted:
            waiting = self._waiting()
            full = sum(other.slots for other in admitted) >= self.roster.capacity
            if full or any(other.rank < ticket.rank for other in waiting):
                refused = ticket not in waiting and len(waiting) >= ticket.max_queued
                return Verdict.FULL if refused else Verdict.QUEUED
        load: Counter[str] = Counter()
        for other in admitted:
            load.update({member.peer.id: other.weight for member in other.placement.loaded if member})
        return self.roster.place(need, load) or Verdict.NOBODY

    def _waiting(self) -> list[Ticket]:
        return [ticket for ticket in self._tickets.values() if not ticket.admitted]

    def _wake_first(self) -> None:
        if not self._online and (waiting := self._waiting()):
            min(waiting, key=lambda ticket: ticket.rank).woken.set()

    def _wake_all(self) -> None:
        for ticket in self._waiting():
            ticket.woken.set()

    def _go_offline(self, error: StoreUnreachable) -> None:
        if self._settled_at is not None:
            log.warning("Redis is unreachable; placing from the last known members: %s", error)
        self._online, self._settled_at = False, None
        self._wake_first()

    async def _release(self) -> None:
        async with self._turn:
            try:
                await self._send_releases()
            except StoreUnreachable as error:
                self._go_offline(error)

    async def _send_releases(self) -> None:
        released, self._released = self._released, []
        for ticket in released if self._online else ():
            await self._store.release(ticket)

    async def _keep_beating(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(BEAT_INTERVAL):
                    await self._beat_now.wait()
            self._beat_now.clear()
            await self._beat()

    async def _beat(self) -> None:
        try:
            async with self._turn:
                await self._synchronize()
        except StoreUnreachable as error:
            self._go_offline(error)
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()

    async def _synchronize(self) -> None:
        await self._send_releases()
        expected = len(self._tickets)
        pulse = await self._store.beat(self._member)
        if self._settled_at is None or self._epoch not in (b"", pulse.epoch):
            self._online, self._settled_at = False, time.monotonic() + _SETTLING
            if self._listener is not None:  # it may hang on a frozen master that has been replaced
                self._listener.cancel()
                self._listener = self._spawn(self._listen())
        self._epoch = pulse.epoch
        settled = time.monotonic() >= self._settled_at
        if settled and (pulse.version != self._version or not self._online):
            self.roster.replace(await self._store.members())
            self._version = pulse.version
        if pulse.tickets != expected or not self._online:
            self._online = settled  # first, so that nothing is decided alone after the account is drawn up
            await self._store.restore(self._member.peer.id, self._tickets.values())
            self._wake_all()

    async def _listen(self) -> None:
        while True:
            with contextlib.suppress(StoreUnreachable):
                async for news in self._store.news(self._member.peer.id):
                    if news is None:
                        self._wake_all()  # what was published while nobody listened is gone
                    elif not news:
                        self._beat_now.set()
                    elif ticket := self._tickets.get(news, self._asking):
                        ticket.woken.set()
            await asyncio.sleep(BEAT_INTERVAL)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
