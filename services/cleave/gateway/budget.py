"""The memory that all requests' bodies may take together, and who gets it next."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any, Self, TypeVar

from cleave.errors import Overloaded
from cleave.heap import Garbage
from cleave.settings import Settings

Result = TypeVar("Result")

SMALL_BODY = 16 << 10  # bytes: such a body costs about what its connection does, and is not counted
_MOST_WAITING = 128  # each has some 300 KiB in its connection's buffer

_THREAD_WORK: ContextVar[list[Future[Any]]] = ContextVar("thread_work")


class Room:
    """A number of bytes, given out in reservations.

    A reservation grows only while all that it may come to still fits. So half-read bodies never wait for one another
    in a circle, and one that stalls holds only what it has sent.
    """

    def __init__(self, capacity: int, callers: int, patience: float) -> None:
        self.largest = capacity * 3 // 4  # a larger reservation counts as this much, or it would never have its turn
        self.patience = patience  # seconds
        self._capacity = self._free = capacity
        self._share = capacity // 2 if callers > 1 else capacity
        self._held: Counter[str] = Counter()
        self._extra: defaultdict[str, dict[Reservation, int]] = defaultdict(dict)  # by caller, with their sizes
        self._waiting: dict[Reservation, tuple[int, asyncio.Future[None]]] = {}

    def fits(self, reservation: "Reservation") -> bool:
        # Every reservation leaves room for far smaller ones.
        spare = min(16 * reservation.most, self._capacity // 8)
        if reservation.most - reservation.held + spare > self._free:
            return False
        if self._held[reservation.caller] == reservation.held or self._is_extra(reservation):
            return True
        overtakes = not reservation.held and any(not self._held[other.caller] for other in self._waiting)
        return not overtakes and self._held[reservation.caller] - reservation.held + reservation.most <= self._share

    async def wait(self, reservation: "Reservation", size: int) -> None:
        """Sets the reservation to `size` once it fits."""
        waiting = Counter(other.caller for other in self._waiting)
        if waiting[reservation.caller] >= _MOST_WAITING // max(len(waiting), 1):
            raise no_room()
        self._waiting[reservation] = size, (turn := asyncio.get_running_loop().create_future())
        try:
            async with asyncio.timeout(self.patience):
                await turn
        except TimeoutError:
            raise no_room() from None
        finally:
            if self._waiting.pop(reservation, None):
                self.wake()

    def set(self, reservation: "Reservation", size: int) -> None:
        self._free -= size - reservation.held
        self._held[reservation.caller] += size - reservation.held
        reservation.held = size
        if not size:
            self._extra[reservation.caller].pop(reservation, None)
        elif self._is_extra(reservation):
            self._extra[reservation.caller][reservation] = reservation.most

    def wake(self) -> None:
        for reservation in sorted(self._waiting, key=lambda reservation: self._held[reservation.caller]):
            size, turn = self._waiting[reservation]
            if not turn.done() and self.fits(reservation):
                del self._waiting[reservation]
                self.set(reservation, size)
                turn.set_result(None)

    def _is_extra(self, reservation: "Reservation") -> bool:
        """A caller's small bodies do not wait for its large ones, up to an eighth of the room."""
        extra = self._extra[reservation.caller]
        small = reservation.most <= self._capacity // 256
        return reservation in extra or (small and sum(extra.values()) + reservation.most <= self._capacity // 8)


class Reservation:
    """One request's part of a room, which may grow to `most` bytes."""

    def __init__(self, room: Room, caller: str, most: int) -> None:
        self.caller = caller
        self.most = min(most, room.largest)
        self.held = 0
        self._room = room

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restart(0)

    def restart(self, most: int) -> None:
        self.most = min(most, self._room.largest)
        if self.held:
            self._room.set(self, 0)
            self._room.wake()

    def take(self, size: int) -> bool:
        """Grows to `size` in all, if it may do so now."""
        if fits := self._room.fits(self):
            self._room.set(self, min(size, self.most))
        return fits

    async def grow(self, size: int) -> None:
        if not self.take(size):
            await self._room.wait(self, min(size, self.most))


class Budget:
    """A body is in `uploads` as bytes until it has room among the parsed, where it stays until its request ends."""

    def __init__(self, settings: Settings, callers: int) -> None:
        total = settings.max_body_memory_bytes
        self.uploads = Room(total // 5, callers, settings.queue_timeout)
        self._parsed = Room(total - total // 5, callers, settings.queue_timeout)
        self._garbage = Garbage()

    @asynccontextmanager
    async def parsed(self, caller: str, weight: int) -> AsyncIterator[Reservation]:
        """A reservation that is given back only when the memory is."""
        work: list[Future[Any]] = []
        _THREAD_WORK.set(work)
        with Reservation(self._parsed, caller, weight) as reservation:
            try:
                yield reservation
            finally:
                if running := [asyncio.wrap_future(each) for each in work if not each.done()]:
                    await asyncio.gather(*running, return_exceptions=True)  # the client has left, but a thread goes on
                work.clear()
                running.clear()
                await asyncio.sleep(0)  # the request's cancelled tasks end
                self._garbage.add(reservation.held)


class Threads(ThreadPoolExecutor):
    """The event loop's executor. It tells the budget what a request has handed to a thread."""

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        future = super().submit(fn, *args, **kwargs)
        work = _THREAD_WORK.get([])
        work[:] = [*(each for each in work if not each.done()), future]
        return future


def no_room() -> Overloaded:
    return Overloaded("The server has no memory free for a request this large (--max-body-memory-bytes). Try again.")
