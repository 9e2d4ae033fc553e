"""Replies as ASGI responses: JSON, errors, and streams of server-sent events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Protocol

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cleave.errors import CleaveError, Overloaded, Unauthenticated
from cleave.gateway.faults import fit_to_show
from cleave.gateway.http.replies.errors import error_reply
from cleave.v1.inference_pb2 import GenerateResponse


def json_response(content: object, status: int = 200) -> Response:
    return Response(orjson.dumps(content), status, media_type="application/json")


def error_response(error: CleaveError) -> Response:
    response = json_response(error_reply(error), error.status)
    if isinstance(error, Overloaded):
        response.headers["retry-after"] = str(error.retry_after)
    elif isinstance(error, Unauthenticated):
        response.headers["www-authenticate"] = "Bearer"
    return response


class Events(Protocol):
    """Writes one route's stream."""

    def feed(self, response: GenerateResponse) -> bytes: ...
    def finish(self) -> bytes: ...
    def fail(self, error: CleaveError) -> bytes: ...


class EventStream(Response):
    """Sends nothing before the first token, so that an early error still gets its own status."""

    def __init__(self, responses: AsyncGenerator[GenerateResponse, None], events: Events, request_id: str) -> None:
        self.background = None
        self._responses = responses
        self._events = events
        self._request_id = request_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        feed = self._events.feed
        async with aclosing(self._responses) as responses:
            first = feed(await anext(responses))
            headers = [
                (b"content-type", b"text/event-stream; charset=utf-8"),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),  # or nginx holds the events back
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            try:
                async for response in responses:
                    if events := feed(response):
                        await send({"type": "http.response.body", "body": events, "more_body": True})
                last = self._events.finish()
            except Exception as error:
                last = self._events.fail(fit_to_show(error, self._request_id))
        await send({"type": "http.response.body", "body": last})
