"""How long, and how often, one request is tried again."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Self, TypeVar

from cleave.cluster.admission import Admission
from cleave.cluster.ticket import Missing
from cleave.errors import CleaveError, PeerLost, PeerUnavailable, Unavailable
from cleave.gateway.timeline import Timeline
from cleave.settings import Settings

Result = TypeVar("Result")

_STRIKES_TO_PROBATION = 2
_LOSSES_PER_STRIKE = 10  # bounds a request that gets a little further before each death


class Recovery:
    """A member that dies under a request is a strike against it, and any progress wipes its strikes out.

    A request that kills a worker takes its whole batch along. So requests with strikes pass through `probation` one
    at a time: the innocent get further and are cleared, and the guilty one collects its strikes alone.
    """

    def __init__(
        self, timeline: Timeline | None, settings: Settings, admission: Admission, probation: asyncio.Lock
    ) -> None:
        self._timeline = timeline
        self._settings = settings
        self._admission = admission
        self._probation = probation
        self._on_probation = False
        self._strikes = self._losses = 0
        self._stalled_since: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._leave_probation()

    async def persist(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        while True:
            if self._strikes >= _STRIKES_TO_PROBATION and not self._on_probation:
                await self._probation.acquire()
                self._on_probation = True
            try:
                return await attempt()
            except Missing as missing:
                self._leave_probation()
                self._check_patience(f"No {missing} came up")
                await self._admission.change()
            except PeerUnavailable as error:
                self._leave_probation()
                if self._timeline is not None:
                    self._timeline.interrupted(error)
                self._admission.roster.failures.note(error.member, error.message)
                if isinstance(error, PeerLost):
                    self._strike()
                else:
                    self._check_patience(f"{error.message} Nothing took its place")

    def progressed(self) -> None:
        self._strikes, self._stalled_since = 0, None
        self._leave_probation()

    def _strike(self) -> None:
        self._strikes += 1
        self._losses += 1
        limit = self._settings.max_attempts
        if self._strikes >= limit or self._losses >= limit * _LOSSES_PER_STRIKE:
            raise CleaveError(f"{self._losses} processes died while they ran this request, so it is not tried again.")
        self._stalled_since = None

    def _leave_probation(self) -> None:
        if self._on_probation:
            self._on_probation = False
            self._probation.release()

    def _check_patience(self, what: str) -> None:
        if self._stalled_since is None:
            self._stalled_since = time.monotonic()
        if time.monotonic() - self._stalled_since > self._settings.recovery_timeout:
            raise Unavailable(f"{what} within {self._settings.recovery_timeout:g} seconds.")
