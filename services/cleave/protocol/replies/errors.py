"""An error in OpenAI's form."""

from typing_extensions import TypedDict

from cleave.errors import CleaveError


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(TypedDict):
    error: ErrorDetail


def error_reply(error: CleaveError) -> ErrorReply:
    return {"error": {"message": error.message, "type": error.type, "param": error.param or None, "code": error.code}}
