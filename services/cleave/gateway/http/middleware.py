"""What every HTTP request passes first: it gets an id, shows its key, is read, is watched, and is logged.

This is plain ASGI, because Starlette's BaseHTTPMiddleware hides a client's leaving.
"""

from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cleave.errors import Unauthenticated, UploadTimedOut
from cleave.gateway import pacing
from cleave.gateway.access import Access
from cleave.gateway.call import Call
from cleave.gateway.faults import fit_to_show
from cleave.gateway.http.intake import Intake
from cleave.gateway.http.leaving import while_connected
from cleave.gateway.http.refusals import error_response
from cleave.gateway.http.sites import Sites
from cleave.gateway.page.document import page_response
from cleave.protocol.anthropic.errors import is_anthropic
from cleave.telemetry.metrics import HTTP_RESPONSES
from cleave.telemetry.tracing import CALLER

OPEN_PATHS = ("/health", "/live")
_POLLED_PATHS = (*OPEN_PATHS, "/metrics", "/internal/overview")
_CLIENT_LEFT = 499  # as in nginx's logs


class RequestMiddleware:
    """`request.state` holds the call, its id, its body, and the body's spellings of fields once a route has read it."""

    def __init__(self, app: ASGIApp, access: Access, sites: Sites, intake: Intake, leaving: Callable[[], bool]) -> None:
        self._app = app
        self._access = access
        self._sites = sites
        self._intake = intake
        self._leaving = leaving

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        request.state.call = call = Call.begin(request.headers.get("x-request-id", ""))
        request.state.id, request.state.spellings = call.id, {}
        CALLER.set(request.headers.get("traceparent", ""))
        status = 0

        def send_with_id(message: Message) -> Awaitable[None]:
            # Not a coroutine: every token passes here.
            nonlocal status
            if not status:
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", call.public_id.encode())]
                if is_anthropic(scope["path"]):
                    message["headers"].append((b"request-id", call.public_id.encode()))
                if self._leaving() or status == UploadTimedOut.status:
                    message["headers"].append((b"connection", b"close"))
                if request.method == "POST":
                    HTTP_RESPONSES.labels(status).inc()
            return send(message)

        async def answer(serve: Awaitable[None]) -> None:
            """Ends every error here, since its traceback would keep the body in memory after its room is given back."""
            try:
                await serve
            except ClientDisconnect:
                pass
            except Exception as error:
                if status:
                    raise
                await _refusal(request, call, error)(scope, receive, send_with_id)

        async def route() -> None:
            await while_connected(receive, self._app(scope, receive, send_with_id))

        async def admit() -> None:
            self._sites.check(request.headers)
            if scope["path"] not in OPEN_PATHS:
                keys = (request.headers.get(name, "").encode("latin-1") for name in ("authorization", "x-api-key"))
                call.caller = self._access.identify(*keys)
                call.identified = True
                if request.method == "POST":
                    self._access.charge(call.caller)
                    pacing.watch(call)
                    async with self._intake.body(request, call):
                        return await answer(route())
            return await route()

        try:
            await answer(admit())
        finally:
            if scope["path"] not in _POLLED_PATHS or status in (401, 403):
                call.log(request.method, scope["path"], status or _CLIENT_LEFT, answered=bool(status))


def _refusal(request: Request, call: Call, error: Exception) -> Response:
    shown = fit_to_show(error, call.id)
    call.outcome = shown.code
    browsing = request.scope["path"] == "/" and "text/html" in request.headers.get("accept", "")
    return page_response(401) if browsing and isinstance(error, Unauthenticated) else error_response(request, shown)
