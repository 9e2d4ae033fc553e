"""What every HTTP request passes first: it gets an id, shows its key, is read up to the limit, and is then watched.

This is plain ASGI, because Starlette's BaseHTTPMiddleware hides a client's leaving.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cleave.errors import RequestTooLarge, Unauthenticated
from cleave.gateway.access import Access, Caller
from cleave.gateway.call import Call
from cleave.gateway.faults import fit_to_show
from cleave.gateway.http.sending import error_response
from cleave.gateway.page.document import page_response
from cleave.telemetry.metrics import HTTP_RESPONSES
from cleave.telemetry.tracing import CALLER

OPEN_PATHS = ("/health", "/live")


class Door:
    """`request.state` holds the request's id, its body, and the body's spellings of fields once a route has read it."""

    def __init__(self, app: ASGIApp, access: Access, max_body_bytes: int, leaving: Callable[[], bool]) -> None:
        self._app = app
        self._access = access
        self._max_body_bytes = max_body_bytes
        self._leaving = leaving

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        request.state.id = request_id = secrets.token_hex(16)
        request.state.call = Call(request_id, Caller())
        request.state.spellings = {}
        CALLER.set(request.headers.get("traceparent", ""))
        started = False

        def send_with_id(message: Message) -> Awaitable[None]:
            # Not a coroutine: every token passes here.
            nonlocal started
            if not started:
                started = True
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if self._leaving():
                    message["headers"].append((b"connection", b"close"))
                if request.method == "POST":
                    HTTP_RESPONSES.labels(message["status"]).inc()
            return send(message)

        try:
            if scope["path"] not in OPEN_PATHS:
                caller = self._access.identify(request.headers.get("authorization", "").encode("latin-1"))
                if request.method == "POST":
                    self._access.charge(caller)
                    request.state.body = await self._read(request)
            await _while_connected(receive, self._app(scope, receive, send_with_id))
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            browsing = scope["path"] == "/" and "text/html" in request.headers.get("accept", "")
            locked_out = browsing and isinstance(error, Unauthenticated)
            response = page_response(401) if locked_out else error_response(fit_to_show(error, request_id))
            await response(scope, receive, send_with_id)

    async def _read(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))  # the HTTP parser has checked its form
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            self._check_size(len(body))
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise RequestTooLarge(f"The request is over the limit of {self._max_body_bytes} bytes (--max-body-bytes).")


async def _while_connected(receive: Receive, serve: Awaitable[None]) -> None:
    """Cancels `serve` as soon as the client leaves, and waits until it has given back what it holds."""
    serving = asyncio.ensure_future(serve)

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        serving.cancel()

    watching = asyncio.create_task(watch())
    try:
        await serving
    except asyncio.CancelledError:
        if not watching.done():
            raise
    finally:
        watching.cancel()
