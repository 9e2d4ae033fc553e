"""The version of a model that `cleave serve` runs: it is kept while it can be, and else replaced as a whole."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

from cleave.checkpoint.pin import Pin
from cleave.checkpoint.source import Checkpoint
from cleave.errors import StartupError
from cleave.settings import Settings

log = logging.getLogger(__name__)

# A copy that pauses between two shards looks whole. So after a move, later changes are followed for this many seconds.
_PROBATION = 600.0
_LOOK_EVERY = 2.0  # seconds

Services = Sequence[tuple[str, Settings]]  # each one's role and settings
T = TypeVar("T")


class Version:
    def __init__(self, name: str, pin: Pin, plan: Callable[[Checkpoint], Services]) -> None:
        self.lost = asyncio.Event()
        self.name = name
        self._pin = pin
        self._plan = plan
        self._checking = asyncio.Lock()
        self._follows_until = 0.0

    def close(self) -> None:
        self._pin.close()

    def pinned(self, services: Services) -> Services:
        return [(role, self._pin.applied(settings)) for role, settings in services]

    def in_users_terms(self, message: str) -> str:
        return self._pin.in_users_terms(message)

    async def check(self, *, weights: bool) -> bool:
        """Whether a service can start on this version. If not, it is `lost`."""
        async with self._checking:
            pin = self._pin
            holds = await _in_thread(lambda: pin.holds(weights=weights))
        if not holds and pin is self._pin:
            self._lose(f"The weights of {self.name} were overwritten, so the version that was started is gone.")
        return holds

    def served(self) -> None:
        """Each of its services is up."""
        if self._follows_until == math.inf:
            self._follows_until = time.monotonic() + _PROBATION
            log.warning("The cluster now serves the new version of %s.", self.name)

    async def watch(self) -> None:
        """Looks for changes to the user's files."""
        seen = None
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            pin = self._pin
            if pin is seen or self.lost.is_set() or not await _in_thread(pin.source_changed):
                continue
            seen = pin
            if time.monotonic() < self._follows_until:
                self._lose(f"The files of {self.name} have changed again.")
            elif not self.lost.is_set():
                log.warning("The files of %s have changed. The version that was started is still served.", self.name)

    async def move(self, retire: Callable[[], Awaitable[None]]) -> Services:
        """Waits for a whole version that fits. The old services go only when there is one, and free their GPUs."""
        said = ""
        while True:
            try:
                pin = await _in_thread(self._pin.successor)
                await retire()
                self._pin.close()
                self._pin = pin
                services = self.pinned(await _in_thread(lambda: self._plan(self._pin.checkpoint)))
            except StartupError as error:
                if error.message != said:
                    log.warning("Waiting for a version that can be served: %s", self.in_users_terms(error.message))
                said = error.message
            else:
                self._follows_until = math.inf
                self.lost.clear()
                return services

    def _lose(self, why: str) -> None:
        if not self.lost.is_set():
            log.warning("%s Moving all its services to the files that are there now.", why)
            self._follows_until = 0
            self.lost.set()


async def _in_thread(work: Callable[[], T]) -> T:
    """Unlike asyncio's own threads, this one does not keep a stopping launcher until a checksum is done."""
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
