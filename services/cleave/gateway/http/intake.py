"""Reads a request's body: up to the limit, before its deadline, and within the budget for all bodies."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from starlette.requests import Request

from cleave.errors import Overloaded, RequestTooLarge, UploadTimedOut
from cleave.gateway.budget import SMALL_BODY, Budget, Reservation
from cleave.gateway.call import Call
from cleave.gateway.http.leaving import while_connected
from cleave.gateway.http.unpacking import is_packed, unpacked
from cleave.gateway.pacing import BULKY, give_way_on_loop
from cleave.gateway.weights import weigh_json
from cleave.settings import Settings

_LEAST_RATE = 16 << 10  # bytes a second
_SHORT_CHUNKED = 256 << 10  # a body of unknown length is taken to be short, until it is longer than this


class Intake:
    def __init__(self, settings: Settings, budget: Budget, connections: int) -> None:
        self._settings = settings
        self._budget = budget
        # Their connections cannot be closed to make room, so some are always left for probes and refusals.
        self._most_running = connections - max(connections // 16, 2)
        self._running: Counter[str] = Counter()

    @asynccontextmanager
    async def body(self, request: Request, call: Call) -> AsyncIterator[None]:
        """Puts the body in `request.state`, and keeps room for what is made of it."""
        caller = call.caller.name
        async with AsyncExitStack() as held:
            try:
                with Reservation(self._budget.uploads, caller, 0) as upload:
                    body = await self._read(request, call, upload)
                    held.enter_context(self._counted(caller))
                    if len(body) > SMALL_BODY:
                        await give_way_on_loop(len(body))
                        weight = weigh_json(body)
                        claim = await held.enter_async_context(self._budget.parsed(caller, weight))
                        if not claim.take(weight):
                            await while_connected(request.receive, claim.grow(weight))
                    await give_way_on_loop(len(body))
                    request.state.body = bytes(body)
                    del body
            finally:
                call.upload_seconds = time.monotonic() - call.began
            try:
                yield
            finally:
                request.state.body = b""  # an idle connection keeps its last request's state

    async def _read(self, request: Request, call: Call, upload: Reservation) -> bytearray:
        expected = int(request.headers.get("content-length", 0))  # the HTTP parser has checked its form
        self._check_size(expected)
        call.size = expected
        body = bytearray()
        chunks: AsyncIterator[bytes] = request.stream()
        if is_packed(",".join(request.headers.getlist("content-encoding"))):
            chunks, expected = unpacked(chunks, self._check_size), 0
        upload.restart(expected := expected or _SHORT_CHUNKED)
        # Waiting for the client uses its patience up, and bytes earn it back. Waiting for room is not held against it.
        patience = most = self._settings.upload_timeout
        while True:
            since = time.monotonic()
            try:
                async with asyncio.timeout(patience):
                    chunk = await anext(chunks, None)
            except TimeoutError:
                raise UploadTimedOut(
                    f"The body stalled, or came at under {_LEAST_RATE} bytes a second (--upload-timeout is {most:g})."
                ) from None
            if chunk is None:
                return body
            patience = min(patience - (time.monotonic() - since) + len(chunk) / _LEAST_RATE, most)
            self._check_size(size := len(body) + len(chunk))
            if size > expected:
                upload.restart(expected := self._settings.max_body_bytes)
            if chunk and size > SMALL_BODY:
                call.size = max(call.size, size)
                await upload.grow(size)
                if size // BULKY > len(body) // BULKY:
                    await give_way_on_loop(4 * BULKY)
            body += chunk

    def _check_size(self, size: int) -> None:
        if size > (most := self._settings.max_body_bytes):
            raise RequestTooLarge(f"The request is over the limit of {most} bytes (--max-body-bytes).")

    @contextmanager
    def _counted(self, caller: str) -> Iterator[None]:
        """A caller leaves one connection to the others for every eight that it has."""
        if self._running.total() + self._running[caller] / 8 >= self._most_running:
            raise Overloaded("The server has too many requests open (--max-connections). Try again shortly.")
        self._running[caller] += 1
        try:
            yield
        finally:
            self._running[caller] -= 1
