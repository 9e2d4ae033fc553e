"""One error type per cause, each with its HTTP status and gRPC code."""

from typing import ClassVar

from grpc import StatusCode

from cleave.v1.cluster_pb2 import Failure


class CleaveError(Exception):
    """An error whose message is fit to show to a user. Raised as it is, it means a fault of the server's."""

    status: ClassVar[int] = 500
    grpc_code: ClassVar[StatusCode] = StatusCode.INTERNAL
    type: ClassVar[str] = "server_error"
    code: ClassVar[str] = "internal_error"

    def __init__(self, message: str, *, param: str = "", member: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.member = member
        self.index: int | None = None  # offline, of the prompt that it is about

    def __init_subclass__(cls) -> None:
        _BY_CODE[cls.code] = cls

    def to_failure(self) -> Failure:
        return Failure(kind=self.code, message=self.message, param=self.param, member=self.member)

    @staticmethod
    def from_failure(failure: Failure) -> "CleaveError":
        kind = _BY_CODE.get(failure.kind, CleaveError)
        return kind(failure.message, param=failure.param, member=failure.member)


_BY_CODE: dict[str, type[CleaveError]] = {}


class StartupError(CleaveError):
    """A service cannot start. The message is the one line that the user sees."""

    code = "startup_failed"


class InvalidRequest(CleaveError):
    """`param` names the field at fault."""

    status, grpc_code = 400, StatusCode.INVALID_ARGUMENT
    type, code = "invalid_request_error", "invalid_request"


class ContextLengthExceeded(InvalidRequest):
    code = "context_length_exceeded"


class RequestTooLarge(InvalidRequest):
    status, grpc_code = 413, StatusCode.RESOURCE_EXHAUSTED
    code = "request_too_large"


class ModelNotFound(InvalidRequest):
    status, grpc_code = 404, StatusCode.NOT_FOUND
    code = "model_not_found"


class UnknownMethod(InvalidRequest):
    status, grpc_code = 404, StatusCode.UNIMPLEMENTED
    code = "unknown_method"


class Unauthenticated(InvalidRequest):
    status, grpc_code = 401, StatusCode.UNAUTHENTICATED
    code = "invalid_api_key"


class Forbidden(InvalidRequest):
    """A web page, a host name or a caller that the operator has not allowed."""

    status, grpc_code = 403, StatusCode.PERMISSION_DENIED
    code = "forbidden"


class UploadTimedOut(InvalidRequest):
    status, grpc_code = 408, StatusCode.DEADLINE_EXCEEDED
    code = "upload_timeout"


class Overloaded(CleaveError):
    """The queue is full."""

    status, grpc_code = 429, StatusCode.RESOURCE_EXHAUSTED
    type, code = "rate_limit_error", "overloaded"
    retry_after = 1  # seconds


class RateLimited(Overloaded):
    """One API key has sent too many requests."""

    code = "rate_limit_exceeded"


class DeadlineExceeded(CleaveError):
    status, grpc_code = 504, StatusCode.DEADLINE_EXCEEDED
    code = "deadline_exceeded"


class ImageDecoderFailed(CleaveError):
    status, grpc_code = 502, StatusCode.UNAVAILABLE
    code = "image_decoder_failed"


class Unavailable(CleaveError):
    """Nothing in the cluster can serve the request."""

    status, grpc_code = 503, StatusCode.UNAVAILABLE
    code = "unavailable"


class AdapterLost(Unavailable):
    """A worker has no copy of an adapter, and the files that it was loaded from have changed or gone."""

    code = "adapter_lost"


class PeerUnavailable(Unavailable):
    """`member` cannot be reached, is draining or has handed the work back. The gateway places the request again."""

    code = "peer_unavailable"


class PeerLost(PeerUnavailable):
    """`member` died, froze or was cut off while it had the request, which may be what killed it."""

    code = "peer_lost"
