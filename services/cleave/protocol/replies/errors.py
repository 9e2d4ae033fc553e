"""An error in OpenAI's form."""

import re
from collections.abc import Mapping

from typing_extensions import TypedDict

from cleave.errors import CleaveError, InvalidRequest


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(TypedDict):
    error: ErrorDetail


def respelled(error: InvalidRequest, spellings: Mapping[str, str]) -> InvalidRequest:
    """Names the field as the client's body did, where the typed request has another name for it."""
    if not (name := spellings.get(error.param.partition("[")[0])):
        return error
    return type(error)(re.sub(rf"(^|(?<=`)){re.escape(error.param)}(?=[` ])", name, error.message), param=name)


def error_reply(error: CleaveError) -> ErrorReply:
    return {"error": {"message": error.message, "type": error.type, "param": error.param or None, "code": error.code}}
