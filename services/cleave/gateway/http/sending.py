"""Replies as ASGI responses: JSON, and streams of server-sent events."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Protocol

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cleave.errors import CleaveError
from cleave.gateway.faults import fit_to_show
from cleave.protocol.replies.pieces import pieces
from cleave.protocol.replies.reports import Responses
from cleave.v1.inference_pb2 import GenerateResponse

# A long reply is rendered for this long, or up to this size, and then sent while other requests have their turn.
_TURN_SECONDS = 0.002
_TURN_BYTES = 1 << 18


def json_response(content: object, status: int = 200) -> Response:
    return Response(orjson.dumps(content), status, media_type="application/json")


class Events(Protocol):
    """Writes one route's stream."""

    def feed(self, response: GenerateResponse) -> Iterator[bytes]: ...
    def finish(self) -> Iterator[bytes]: ...
    def fail(self, error: CleaveError) -> Iterator[bytes]: ...


class EventStream(Response):
    """Sends nothing before the first token, so that an early error still gets its own status."""

    def __init__(self, responses: Responses, events: Events, request_id: str) -> None:
        self.background = None
        self._responses = responses
        self._events = events
        self._request_id = request_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = self._events
        async with aclosing(self._responses) as responses:
            first = await anext(responses)
            headers = [
                (b"content-type", b"text/event-stream; charset=utf-8"),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),  # or nginx holds the events back
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            try:
                await _send_pieces(send, events.feed(first))
                async for response in responses:
                    await _send_pieces(send, events.feed(response))
                last = events.finish()
            except Exception as error:
                last = events.fail(fit_to_show(error, self._request_id))
        await _send_pieces(send, last, end=True)


class LongJson(Response):
    """A reply that may have long lists. What `reply` holds for it is let go once it is sent, or the client has left."""

    def __init__(self, reply: AbstractAsyncContextManager[object]) -> None:
        self.background = None
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._reply as content:
            first, more = _turn(rest := pieces(content))
            headers = [(b"content-type", b"application/json")]
            if not more:
                headers.append((b"content-length", b"%d" % len(first)))
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": first, "more_body": more})
            if more:
                await _send_pieces(send, rest, end=True)


async def _send_pieces(send: Send, rest: Iterator[bytes], *, end: bool = False) -> None:
    while True:
        body, more = _turn(rest)
        if body or (end and not more):
            await send({"type": "http.response.body", "body": body, "more_body": more or not end})
        if not more:
            return
        await asyncio.sleep(0)  # sending waits only when the client is behind


def _turn(rest: Iterator[bytes]) -> tuple[bytes, bool]:
    """The next pieces, and whether there may be more."""
    body, deadline = bytearray(), time.monotonic() + _TURN_SECONDS
    for piece in rest:
        body += piece
        # A short reply goes out whole however busy the machine is.
        if len(body) > _TURN_BYTES or (len(body) > _TURN_BYTES >> 4 and time.monotonic() > deadline):
            return bytes(body), True
    return bytes(body), False
