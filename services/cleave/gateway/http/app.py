"""Puts the routes, the middleware and the OpenAPI document together."""

import asyncio
from functools import cache

from fastapi import FastAPI, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from cleave.errors import InvalidRequest
from cleave.gateway.access import Access
from cleave.gateway.dispatch import Dispatcher
from cleave.gateway.http.adapters import AdapterRoutes
from cleave.gateway.http.intake import Intake
from cleave.gateway.http.middleware import RequestMiddleware
from cleave.gateway.http.openapi import Operation, document
from cleave.gateway.http.refusals import bad_request, no_such_route
from cleave.gateway.http.routes import HttpRoutes
from cleave.gateway.http.scoring import scoring_operations
from cleave.gateway.http.sending import json_response
from cleave.gateway.http.sites import Sites
from cleave.gateway.http.views import Views
from cleave.protocol.anthropic.body import MessagesBody, MessageTokensBody
from cleave.protocol.anthropic.shapes import AssistantMessage, MessageTokens
from cleave.protocol.chat.body import ChatBody
from cleave.protocol.chat.reply import ChatCompletion
from cleave.protocol.completions.body import CompletionBody
from cleave.protocol.completions.reply import TextCompletion
from cleave.protocol.pooling.body import EmbeddingBody, PoolingBody
from cleave.protocol.pooling.reply import EmbeddingList, PoolingList
from cleave.protocol.responses.body import InputTokensBody, ResponseBody
from cleave.protocol.responses.shapes import InputTokens, ModelResponse
from cleave.protocol.status import ClusterView, Health, ModelCard, ModelList
from cleave.protocol.tokens.body import DetokenizeBody, TokenizeBody
from cleave.protocol.tokens.reply import Detokenized, Tokenized, TokenizerFacts
from cleave.settings import Settings


def make_app(settings: Settings, dispatcher: Dispatcher, access: Access, sites: Sites, intake: Intake) -> FastAPI:
    routes = HttpRoutes(settings, dispatcher)
    operations = [
        Operation("/v1/chat/completions", routes.chat, ChatCompletion, ChatBody),
        Operation("/v1/completions", routes.completions, TextCompletion, CompletionBody),
        Operation("/v1/responses", routes.responses, ModelResponse, ResponseBody),
        Operation("/v1/responses/input_tokens", routes.input_tokens, InputTokens, InputTokensBody),
        Operation("/v1/messages", routes.messages, AssistantMessage, MessagesBody),
        Operation("/v1/messages/count_tokens", routes.count_tokens, MessageTokens, MessageTokensBody),
        Operation("/v1/embeddings", routes.embeddings, EmbeddingList, EmbeddingBody),
        Operation("/pooling", routes.pooling, PoolingList, PoolingBody),
        *scoring_operations(dispatcher),
        Operation("/tokenize", routes.tokenize, Tokenized, TokenizeBody),
        Operation("/detokenize", routes.detokenize, Detokenized, DetokenizeBody),
        Operation("/tokenizer_info", routes.tokenizer_info, TokenizerFacts),
        Operation("/v1/models", routes.models, ModelList),
        Operation("/v1/models/{model:path}", routes.model, ModelCard),
        *AdapterRoutes(dispatcher.adapters).operations,
        Operation("/v1/cluster", routes.cluster, ClusterView),
        Operation("/health", routes.health, Health),
        Operation("/live", routes.live, Health),
    ]
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: no_such_route, InvalidRequest: bad_request},
    )
    app.add_middleware(RequestMiddleware, access, sites, intake, lambda: dispatcher.leaving)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )
    for operation in operations:
        app.add_api_route(operation.path, operation.endpoint, methods=["POST"] if operation.body else ["GET", "HEAD"])
    views = Views(dispatcher, has_admin=bool(settings.admin_api_key))
    for path, view in (("/metrics", views.metrics), ("/", views.page), ("/internal/overview", views.overview)):
        app.add_api_route(path, view, methods=["GET", "HEAD"])

    @cache
    def described() -> object:
        return document(operations, keys=bool(settings.api_key))

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(await asyncio.to_thread(described))

    return app
