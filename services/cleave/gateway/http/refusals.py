"""Errors as HTTP responses, each in the form of the API that was asked."""

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from cleave.errors import CleaveError, InvalidRequest, Overloaded, Unauthenticated
from cleave.gateway.http.sending import json_response
from cleave.protocol.anthropic.errors import is_anthropic, message_error
from cleave.protocol.replies.errors import error_reply, respelled


def error_response(http: Request, error: CleaveError) -> Response:
    response = _response(http, error, error.status, error.code)
    if isinstance(error, Overloaded):
        response.headers["retry-after"] = str(error.retry_after)
    elif isinstance(error, Unauthenticated):
        response.headers["www-authenticate"] = "Bearer"
    return response


async def bad_request(http: Request, error: InvalidRequest) -> Response:
    return error_response(http, respelled(error, http.state.spellings))


async def no_such_route(http: Request, refusal: HTTPException) -> Response:
    """The router's 404 and 405."""
    error = InvalidRequest(f"{refusal.detail}: {http.method} {http.scope['path'][:200]}")
    code = "method_not_allowed" if refusal.status_code == 405 else "unknown_url"
    response = _response(http, error, refusal.status_code, code)
    response.headers.update(refusal.headers or {})
    return response


def _response(http: Request, error: CleaveError, status: int, code: str) -> Response:
    http.state.call.outcome = code
    if is_anthropic(http.scope["path"]):
        return json_response(message_error(error, status, code, http.state.call.public_id), status)
    return json_response({"error": {**error_reply(error)["error"], "code": code}}, status)
