"""An error in OpenAI's form."""

from cleave.errors import CleaveError
from cleave.protocol.replies.shapes import ErrorReply


def error_reply(error: CleaveError) -> ErrorReply:
    return {"error": {"message": error.message, "type": error.type, "param": error.param or None, "code": error.code}}
