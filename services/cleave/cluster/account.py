"""A gateway's own claims and tickets. They are the truth, from which Redis is put right. No socket is touched here."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator

from cleave.cluster.changes import Changes
from cleave.cluster.roster import Roster
from cleave.cluster.store import TicketEvent
from cleave.cluster.ticket import Claim, Holder, Ticket
from cleave.errors import Overloaded
from cleave.settings import Settings
from cleave.v1.cluster_pb2 import Member


class Account:
    """`notify` is called when there are changes to take."""

    def __init__(self, settings: Settings, gateway: Member, roster: Roster, notify: Callable[[], None]) -> None:
        self._queue_timeout = settings.queue_timeout
        self._gateway = gateway
        self._roster = roster
        self._notify = notify
        self._changes = Changes(gateway.secret_tag)
        self._holders: dict[Claim, Holder] = {}
        self._tickets: dict[str, Ticket] = {}  # waiting or held
        self._to_ask: dict[Claim, None] = {}
        self._arriving: list[Claim] = []  # asked for, and not yet answered
        self._numbers = itertools.count()
        self._last_arrival = 0

    def claim(self, caller: str, priority: int) -> Claim:
        self._last_arrival = max(self._last_arrival + 1, time.time_ns() // 1000)
        return Claim(f"{self._last_arrival:014x}@{self._gateway.peer.id}", caller, priority)

    @contextlib.contextmanager
    def pursuing(self, claim: Claim, holder: Holder) -> Iterator[None]:
        """Gets the holder what it wants, and at the end gives back all that the claim has."""
        self._holders[claim] = holder
        self.ask(claim)
        try:
            yield
        finally:
            self.give_up(claim)

    def ask(self, claim: Claim) -> None:
        """Its holder may want more."""
        self._to_ask[claim] = None
        self._notify()

    def keep(self, ticket: Ticket, slots: int) -> None:
        """Gives back all but `slots` of the ticket's."""
        if ticket.name in self._tickets:
            self._lower(ticket, slots)
            self._changes.keep(ticket)
            self._notify()

    def give_up(self, claim: Claim) -> None:
        """Its holder hears no more."""
        self._holders.pop(claim, None)
        for ticket in filter(None, [claim.waiting, *claim.held.values()]):
            self.keep(ticket, 0)

    def take_changes(self) -> str:
        to_ask, self._to_ask = self._to_ask, {}
        for claim in to_ask:
            if claim in self._holders and claim.waiting is None:
                with self._serving(claim) as holder:
                    if need := holder.wanted():
                        self._enqueue(Ticket(f"{claim.name}/{next(self._numbers):012x}", claim, need))
        return self._changes.take()

    def delivered(self) -> None:
        """A store has taken the changes and its events are applied, so what still waits is in the queue."""
        for claim in self._arriving:
            claim.queued_since = claim.queued_since or (time.monotonic() if claim.waiting else None)
        self._arriving.clear()

    def statement(self, *, waiting: bool) -> str:
        """The whole account, as changes to an empty one."""
        changes = Changes(self._gateway.secret_tag)
        for ticket in self._tickets.values():
            if ticket.slots:
                changes.hold(ticket)
            elif waiting:
                changes.ask(ticket)
        return changes.take()

    def apply(self, event: TicketEvent) -> None:
        if (ticket := self._tickets.get(event.ticket)) is None:
            return  # it was given back meanwhile
        with self._serving(claim := ticket.claim) as holder:
            if event.kind == "refused":
                raise Overloaded("The server's queue is full. Try again shortly.")
            if event.kind == "granted":
                claim.waiting, claim.begun, claim.held[ticket.name] = None, True, ticket
                ticket.slots, ticket.placement = event.slots, event.placement
                holder.granted(ticket)
            elif event.slots < ticket.slots:
                self._lower(ticket, event.slots)
                holder.preempted(ticket)
            self.ask(claim)

    def review(self) -> None:
        """For each heartbeat: notes what has been served, and ends the waits that are in vain."""
        for claim in list(self._holders):
            if claim.held:
                self._charge(next(iter(claim.held.values())))
            elif claim.waiting:
                with self._serving(claim):
                    self._roster.require(claim.waiting.need)
                    if not claim.begun and time.monotonic() > (claim.queued_since or math.inf) + self._queue_timeout:
                        raise Overloaded(f"No slot came free in {self._queue_timeout:g} seconds.")
        self._notify()

    @contextlib.contextmanager
    def _serving(self, claim: Claim) -> Iterator[Holder]:
        """An error ends this claim's attempt, and no other's."""
        holder = self._holders[claim]
        try:
            yield holder
        except Exception as error:
            self.give_up(claim)
            claim.queued_since = None
            holder.fail(error)

    def _enqueue(self, ticket: Ticket) -> None:
        if not (claim := ticket.claim).held:
            self._roster.require(ticket.need)
        claim.waiting = self._tickets[ticket.name] = ticket
        self._changes.ask(ticket)
        self._arriving.append(claim)

    def _lower(self, ticket: Ticket, slots: int) -> None:
        claim, ticket.slots = ticket.claim, slots
        self._charge(ticket)
        if not slots:
            del self._tickets[ticket.name]
            if claim.held.pop(ticket.name, None) is None:
                claim.waiting = None

    def _charge(self, ticket: Ticket) -> None:
        if ticket.claim.served:
            self._changes.serve(ticket, ticket.claim.served)
            ticket.claim.served = 0
