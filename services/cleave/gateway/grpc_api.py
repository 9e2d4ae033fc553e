"""The public gRPC API: cleave.v1.Inference, with health checks and reflection."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from cleave.errors import CleaveError, Overloaded
from cleave.gateway import limits
from cleave.gateway.access import Access, Caller
from cleave.gateway.call import Call
from cleave.gateway.dispatch import Dispatcher
from cleave.gateway.faults import fit_to_show
from cleave.gateway.grpc_replies import public_responses
from cleave.settings import Settings
from cleave.telemetry.tracing import CALLER
from cleave.v1 import inference_pb2 as api
from cleave.v1.inference_pb2_grpc import InferenceServicer, add_InferenceServicer_to_server

Context = grpc.aio.ServicerContext[Any, Any]

_SERVICE = api.DESCRIPTOR.services_by_name["Inference"].full_name
_FREE_METHODS = ("ListModels", "GetTokenizerInfo")
_WATCH_INTERVAL = 0.25  # seconds
# Clients refuse trailers past 8 KiB, and percent-encoding triples a byte.
_MESSAGE_BYTES = 2000


def make_server(settings: Settings, dispatcher: Dispatcher, access: Access) -> grpc.aio.Server:
    server = grpc.aio.server(
        interceptors=[_Guard(access)],
        options=(
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", min(settings.max_body_bytes, 2**31 - 1)),
            # A client that vanishes without closing its connection gives its work up within a minute.
            ("grpc.keepalive_time_ms", 30_000),
            ("grpc.keepalive_timeout_ms", 20_000),
            ("grpc.http2.max_pings_without_data", 0),
        ),
    )
    add_InferenceServicer_to_server(_Inference(settings, dispatcher), server)
    health_pb2_grpc.add_HealthServicer_to_server(_Health(dispatcher), server)
    reflection.enable_server_reflection((_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    return server


class _Inference(InferenceServicer):
    def __init__(self, settings: Settings, dispatcher: Dispatcher) -> None:
        self._settings = settings
        self._dispatcher = dispatcher

    async def Generate(self, request: api.Request, context: Context) -> None:  # type: ignore[override]
        # Writing, unlike yielding, lets a cancelled call close the dispatcher's generator at once.
        async with _call(context) as call:
            limits.check_request(request)
            responses = public_responses(self._settings, self._dispatcher.generate(request, call))
            async with aclosing(responses):
                async for response in responses:
                    await context.write(response)

    async def Embed(self, request: api.Request, context: Context) -> api.EmbedResponse:
        async with _call(context) as call:
            limits.check_request(request)
            return await self._dispatcher.embed(request, call)

    async def Tokenize(self, request: api.Request, context: Context) -> api.TokenizeResponse:
        async with _call(context) as call:
            limits.check_request(request)
            return await self._dispatcher.tokenize(request, call)

    async def Detokenize(self, request: api.DetokenizeRequest, context: Context) -> api.DetokenizeResponse:
        async with _call(context) as call:
            limits.check_tokens(len(request.tokens), "tokens")
            return await self._dispatcher.detokenize(request, call)

    async def GetTokenizerInfo(self, request: api.TokenizerInfoRequest, context: Context) -> api.TokenizerInfo:
        async with _call(context) as call:
            return await self._dispatcher.tokenizer_info(call)

    async def ListModels(self, request: api.ListModelsRequest, context: Context) -> api.ListModelsResponse:
        return api.ListModelsResponse(models=self._dispatcher.models())


class _Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """Says what GET /health says."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    async def Check(self, request: Any, context: Context) -> Any:
        response = self._status(request.service)
        if response.status == response.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "There is no such service.")
        return response

    async def Watch(self, request: Any, context: Context) -> None:
        told = None
        while True:
            if (response := self._status(request.service)) != told:
                await context.write(told := response)
            await asyncio.sleep(_WATCH_INTERVAL)

    def _status(self, service: str) -> Any:
        if service not in ("", _SERVICE):
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        return health_pb2.HealthCheckResponse(status="SERVING" if self._dispatcher.ready() else "NOT_SERVING")


class _Guard(grpc.aio.ServerInterceptor):
    """Turns a caller away before its message is read."""

    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        service, _, method = details.method.removeprefix("/").partition("/")
        try:
            if service != health.SERVICE_NAME:
                authorization = dict(details.invocation_metadata or ()).get("authorization", "")
                caller = self._access.identify(str(authorization).encode(errors="replace"))
                if service == _SERVICE and method not in _FREE_METHODS:
                    self._access.charge(caller)
        except CleaveError as error:
            return _refusal(error)
        return await continuation(details)


def _refusal(error: CleaveError) -> Any:
    async def refuse(requests: object, context: Any) -> None:
        await _abort(context, error)

    # On the wire every kind of call is a pair of streams, so this one handler stands in for them all.
    return grpc.stream_stream_rpc_method_handler(refuse)


@asynccontextmanager
async def _call(context: Context) -> AsyncIterator[Call]:
    """Gives the call its id, and ends it with the status of any error."""
    request_id = secrets.token_hex(16)
    CALLER.set(next((str(value) for key, value in context.invocation_metadata() or () if key == "traceparent"), ""))
    try:
        yield Call(request_id, Caller())
    except Exception as error:
        if context.done():  # a write failed because the client has left
            return
        await _abort(context, fit_to_show(error, request_id))


async def _abort(context: Context, error: CleaveError) -> NoReturn:
    trailers = [("error-code", error.code)]
    if error.param:
        trailers.append(("error-param", error.param[:200].encode("unicode_escape").decode()))
    if isinstance(error, Overloaded):
        trailers.append(("retry-after", str(error.retry_after)))
    message = error.message.encode()[:_MESSAGE_BYTES].decode(errors="ignore")
    await context.abort(error.grpc_code, message, tuple(trailers))
