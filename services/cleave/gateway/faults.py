"""What a client is told of an exception."""

import logging

from cleave.errors import CleaveError

log = logging.getLogger(__name__)


def fit_to_show(error: Exception, request_id: str) -> CleaveError:
    """A fault of ours goes to the log, and the client learns only where to look."""
    if isinstance(error, CleaveError):
        return error
    log.error("Request %s failed", request_id, exc_info=error, extra={"request_id": request_id})
    return CleaveError(f"An internal error occurred; the gateway's log has it under {request_id}.")
