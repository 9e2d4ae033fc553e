"""The public gRPC API: cleave.v1.Inference, with health checks and reflection."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from cleave.gateway.access import Access
from cleave.gateway.budget import Budget
from cleave.gateway.call import Call
from cleave.gateway.dispatch import Dispatcher
from cleave.gateway.grpc_calls import SERVICE, Calls
from cleave.gateway.scoring import classify, score
from cleave.protocol import limits
from cleave.rpc.status import Context
from cleave.settings import Settings
from cleave.v1 import inference_pb2 as api

_WATCH_INTERVAL = 0.25  # seconds
# gRPC cannot close an idle connection to make room for a new one, so none is kept for long.
_HANDSHAKE_SECONDS = 5


def make_server(
    settings: Settings, dispatcher: Dispatcher, access: Access, budget: Budget, connections: int
) -> grpc.aio.Server:
    server = grpc.aio.server(
        interceptors=[_Guard(Calls(settings, access, budget), _Inference(dispatcher))],
        options=(
            ("grpc.so_reuseport", 0),
            ("grpc.max_receive_message_length", min(settings.max_body_bytes, 2**31 - 1)),
            # Or the flow-control window grows, and whole messages come in before they are asked for.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.max_allowed_incoming_connections", connections),
            ("grpc.server_handshake_timeout_ms", _milliseconds(min(settings.upload_timeout, _HANDSHAKE_SECONDS))),
            ("grpc.max_connection_idle_ms", _milliseconds(settings.upload_timeout)),
            # A client that vanishes without closing its connection gives its work up within a minute.
            ("grpc.keepalive_time_ms", 30_000),
            ("grpc.keepalive_timeout_ms", 20_000),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.max_ping_strikes", 0),  # clients may ping as often as they like
        ),
    )
    health_pb2_grpc.add_HealthServicer_to_server(_HealthChecks(dispatcher), server)
    reflection.enable_server_reflection((SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    return server


def _milliseconds(seconds: float) -> int:
    return min(max(int(seconds * 1000), 1), 2**31 - 1)


class _Inference:
    """Each method yields the messages of its reply."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def Generate(self, request: api.Request, call: Call) -> AsyncGenerator[api.GenerateResponse, None]:
        limits.check_request(request)
        return self._dispatcher.generate(request, call, repeat_reports=True)

    async def Embed(self, request: api.Request, call: Call) -> AsyncGenerator[api.EmbedResponse, None]:
        limits.check_request(request)
        request.ClearField("scoring")
        yield await self._dispatcher.embed(request, call)

    async def Score(self, request: api.Request, call: Call) -> AsyncGenerator[api.ScoreResponse, None]:
        limits.check_request(request)
        yield await score(self._dispatcher, request, call)

    async def Classify(self, request: api.Request, call: Call) -> AsyncGenerator[api.ClassifyResponse, None]:
        limits.check_request(request)
        yield await classify(self._dispatcher, request, call)

    async def Tokenize(self, request: api.Request, call: Call) -> AsyncGenerator[api.TokenizeResponse, None]:
        limits.check_request(request)
        yield await self._dispatcher.tokenize(request, call)

    async def Detokenize(
        self, request: api.DetokenizeRequest, call: Call
    ) -> AsyncGenerator[api.DetokenizeResponse, None]:
        limits.check_tokens(len(request.tokens), "tokens")
        yield await self._dispatcher.detokenize(request, call)

    async def GetTokenizerInfo(
        self, request: api.TokenizerInfoRequest, call: Call
    ) -> AsyncGenerator[api.TokenizerInfo, None]:
        yield await self._dispatcher.tokenizer_info(request, call)

    async def ListModels(self, _: object, call: Call) -> AsyncGenerator[api.ListModelsResponse, None]:
        yield api.ListModelsResponse(models=self._dispatcher.models())


class _HealthChecks(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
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
        if service not in ("", SERVICE.full_name):
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        return health_pb2.HealthCheckResponse(status="SERVING" if self._dispatcher.ready() else "NOT_SERVING")


class _Guard(grpc.aio.ServerInterceptor):
    """Hands a call to `Calls` before its message is read."""

    def __init__(self, calls: Calls, inference: _Inference) -> None:
        self._calls = calls
        self._inference = inference

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        service, _, method = details.method.removeprefix("/").partition("/")
        metadata = {key: str(value) for key, value in details.invocation_metadata or ()}
        if service == health.SERVICE_NAME:
            return await continuation(details)
        if service == reflection.SERVICE_NAME and self._calls.knows(metadata):
            return await continuation(details)
        known = service == SERVICE.full_name and method in SERVICE.methods_by_name
        answer = getattr(self._inference, method) if known else None
        # On the wire every kind of call is a pair of streams, and this kind of handler reads only when it chooses to.
        return grpc.stream_stream_rpc_method_handler(partial(self._calls.serve, details.method, metadata, answer))
