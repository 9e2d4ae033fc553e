"""An error in Anthropic's form."""

from typing import Literal

from typing_extensions import TypedDict

from cleave.errors import CleaveError, ContextLengthExceeded, InvalidRequest

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class ThreadNotFound(InvalidRequest):
    """Anthropic's SDKs answer this code by sending the whole conversation."""

    status, code = 404, "thread_not_found"


class MessageErrorCause(TypedDict):
    error_code: str


class MessageErrorDetail(TypedDict):
    type: str
    message: str
    details: MessageErrorCause


class MessageError(TypedDict):
    type: Literal["error"]
    error: MessageErrorDetail
    request_id: str


def is_anthropic(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")


def message_error(error: CleaveError, status: int, code: str, request_id: str) -> MessageError:
    # Claude Code knows a full context by these words.
    lead = "prompt is too long: " if isinstance(error, ContextLengthExceeded) else ""
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    detail = MessageErrorDetail(type=kind, message=lead + error.message, details={"error_code": code})
    return {"type": "error", "error": detail, "request_id": request_id}
