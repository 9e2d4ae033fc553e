"""A request's work, spread over the tickets that it is granted. A failure ends them all, for a new attempt."""

import asyncio
from abc import ABC, abstractmethod

from cleave.cluster.admission import Admission
from cleave.cluster.catalog import deployment_name
from cleave.cluster.ticket import Need, Placement, Ticket
from cleave.gateway.preparation import Preparation
from cleave.gateway.recovery import Recovery
from cleave.gateway.timeline import Timeline
from cleave.protocol.replies.fingerprint import system_fingerprint
from cleave.telemetry.traffic import traffic_of


class Work(ABC):
    """What generating and embedding share. All of one reply comes from workers of one fingerprint."""

    def __init__(self, preparation: Preparation, recovery: Recovery, admission: Admission, timeline: Timeline) -> None:
        self.fingerprint = ""
        self._begun = False  # some of the reply exists, so only equal workers can carry on
        self._preparation = preparation
        self._recovery = recovery
        self._failures = admission.roster.failures
        self._account = admission.account
        self._timeline = timeline
        self._claim = self._account.claim(timeline.caller, preparation.priority)
        self._over = asyncio.Event()
        self._error: Exception | None = None

    @property
    def system_fingerprint(self) -> str:
        return system_fingerprint(self.fingerprint, self._preparation.preparer.fingerprint, self._preparation.adapter)

    @abstractmethod
    def wanted(self) -> Need | None: ...

    def granted(self, ticket: Ticket) -> None:
        self.fingerprint = ticket.placement.worker.fingerprint
        self._timeline.placed(ticket.placement)
        self._start(ticket)

    @abstractmethod
    def preempted(self, ticket: Ticket) -> None: ...

    def fail(self, error: Exception) -> None:
        if not self._over.is_set():
            self._error = error
            self.end_attempt()

    def end_attempt(self) -> None:
        self._account.give_up(self._claim)
        self._stop()
        self._over.set()

    @abstractmethod
    def _line_up(self) -> None:
        """Makes all that is unfinished wait for slots."""

    @abstractmethod
    def _start(self, ticket: Ticket) -> None: ...

    @abstractmethod
    def _stop(self) -> None:
        """Ends all that runs."""

    async def _prepare(self) -> None:
        await self._recovery.persist(self._preparation.ensure)
        self._recovery.progressed()
        self._timeline.prepared()

    async def _attempt(self) -> None:
        await self._preparation.ensure(begun=self._begun)
        self._timeline.model = self._preparation.model
        self._timeline.traffic = traffic_of(deployment_name(self._preparation.preparer))
        self._over.clear()
        self._error, self.fingerprint = None, self.fingerprint if self._begun else ""
        self._line_up()
        try:
            with self._timeline.attempt(), self._account.pursuing(self._claim, self):
                await self._over.wait()
                if self._error is not None:
                    raise self._error
        finally:
            self.end_attempt()

    def _worked(self, placement: Placement) -> None:
        """A ticket has given its first result."""
        for member in filter(None, (placement.postprocessor, placement.worker)):
            self._failures.clear(member.peer.id)
