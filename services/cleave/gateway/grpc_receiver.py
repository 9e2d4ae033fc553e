"""Receives a gRPC call's message. Its size shows only once it is whole, and a read that has begun cannot pause."""

import asyncio
from collections import defaultdict

import psutil

from cleave.errors import InvalidRequest, UploadTimedOut
from cleave.gateway.budget import Reservation, no_room
from cleave.rpc.status import Context
from cleave.settings import Settings

_TIMEOUTS_PER_MESSAGE = 3  # no progress shows, so one deadline covers it all
# A small message is whole within these ticks. They are counted, so that a busy event loop does not use them up.
_TICKS, _TICK_SECONDS = 4, 0.005
_WATCH_SECONDS = 0.02


class MessageReceiver:
    """Room is kept for the largest message while there is such room.

    Without it a call is read all the same, or small ones would wait for large. Such reads begin one by one, and those
    that last are refused as soon as the process has grown by a tenth of the budget.
    """

    def __init__(self, settings: Settings) -> None:
        self._seconds = _TIMEOUTS_PER_MESSAGE * settings.upload_timeout
        self._growth = settings.max_body_memory_bytes // 10
        self._process = psutil.Process()
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # so that callers alternate
        self._beginning = asyncio.Lock()
        self._watched = self._ceiling = 0

    async def receive(self, context: Context, upload: Reservation) -> bytes:
        try:
            async with asyncio.timeout(self._seconds):
                data = await (context.read() if upload.take(upload.most) else self._watch(context, upload))
        except TimeoutError:
            raise UploadTimedOut(f"The message took over {self._seconds:g} seconds (--upload-timeout).") from None
        if not isinstance(data, bytes):
            raise InvalidRequest("The call has no message, or one over the limit (--max-body-bytes).")
        return data

    async def _watch(self, context: Context, upload: Reservation) -> object:
        reading = None
        if not self._watched:
            self._ceiling = self._process.memory_info().rss + self._growth
        self._watched += 1
        try:
            async with self._turns[upload.caller], self._beginning:
                reading = asyncio.ensure_future(context.read())
                for _ in range(_TICKS):
                    if (await asyncio.wait([reading], timeout=_TICK_SECONDS))[0]:
                        break
            while not reading.done() and not upload.take(upload.most):
                if self._process.memory_info().rss > self._ceiling:
                    raise no_room()
                await asyncio.wait([reading], timeout=_WATCH_SECONDS)
            return await reading
        finally:
            self._watched -= 1
            if reading is not None:
                reading.cancel()
