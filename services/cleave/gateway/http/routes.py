"""What each HTTP route does: read a body, ask the dispatcher, write the reply."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import TypeVar

from fastapi import Request, Response

from cleave.errors import ModelNotFound, Unavailable
from cleave.gateway.dispatch import Dispatcher
from cleave.gateway.http.holding import Holding
from cleave.gateway.http.own_ids import OwnIds
from cleave.gateway.http.reading import read_body, read_request
from cleave.gateway.http.sending import Events, EventStream, LongJson, json_response
from cleave.protocol.anthropic.body import MessagesBody, MessageTokensBody
from cleave.protocol.anthropic.reply import MessageBuilder, MessageStream
from cleave.protocol.anthropic.shapes import MessageTokens
from cleave.protocol.bodies.prompts import PromptedBody
from cleave.protocol.chat.body import ChatBody
from cleave.protocol.chat.reply import ChatStream, chat_completion
from cleave.protocol.completions.body import CompletionBody
from cleave.protocol.completions.reply import CompletionStream, text_completion
from cleave.protocol.pooling.body import EmbeddingBody, PoolingBody
from cleave.protocol.pooling.reply import embedding_list, pooling_list
from cleave.protocol.replies.whole import WholeReply
from cleave.protocol.responses.body import InputTokensBody, ResponseBody
from cleave.protocol.responses.reply import ResponseBuilder, ResponseStream
from cleave.protocol.responses.shapes import InputTokens
from cleave.protocol.status import ClusterView, Health, ModelList, cluster_member, model_card
from cleave.protocol.tokens.body import DetokenizeBody, TokenizeBody
from cleave.protocol.tokens.reply import Detokenized, Tokenized, tokenizer_facts
from cleave.settings import Settings
from cleave.v1 import inference_pb2 as api

Completing = TypeVar("Completing", bound=ChatBody | CompletionBody)
Building = TypeVar("Building", bound=ResponseBody | MessagesBody)

log = logging.getLogger(__name__)


class HttpRoutes:
    """Each method's docstring is its description in the OpenAPI document."""

    def __init__(self, settings: Settings, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._holding = Holding()
        self._own_ids = OwnIds(settings, dispatcher)

    async def chat(self, http: Request) -> Response:
        """Answers a conversation."""
        return await self._complete(http, ChatBody, ChatStream, chat_completion)

    async def completions(self, http: Request) -> Response:
        """Continues one or more texts."""
        return await self._complete(http, CompletionBody, CompletionStream, text_completion)

    async def responses(self, http: Request) -> Response:
        """Answers a conversation in the form of the Responses API. Nothing is stored."""
        return await self._build(http, ResponseBody, ResponseStream, ResponseBuilder)

    async def input_tokens(self, http: Request) -> Response:
        """Counts the tokens of a response's prompt."""
        count = await self._count(http, InputTokensBody)
        return json_response(InputTokens(object="response.input_tokens", input_tokens=count))

    async def messages(self, http: Request) -> Response:
        """Answers a conversation in the form of Anthropic's Messages API."""
        return await self._build(http, MessagesBody, MessageStream, MessageBuilder)

    async def count_tokens(self, http: Request) -> Response:
        """Counts the tokens of a message's prompt."""
        return json_response(MessageTokens(input_tokens=await self._count(http, MessageTokensBody)))

    async def embeddings(self, http: Request) -> Response:
        """Gives one vector for each input."""
        body, request = await read_request(http, EmbeddingBody)
        if body.ids_in_doubt:
            await self._own_ids.check(request, http.state.call)
        response = await self._dispatcher.embed(request, http.state.call)
        return LongJson(nullcontext(embedding_list(body, response)))

    async def pooling(self, http: Request) -> Response:
        """Pools each input's hidden states by a chosen method, or gives them all."""
        body, request = await read_request(http, PoolingBody)
        response = await self._dispatcher.embed(request, http.state.call)
        return LongJson(nullcontext(pooling_list(body, response)))

    async def tokenize(self, http: Request) -> Response:
        """Gives the token ids of a text, or of a conversation after the chat template."""
        body, request = await read_request(http, TokenizeBody)
        response = await self._dispatcher.tokenize(request, http.state.call)
        tokens = response.prompts[0]
        await self._own_ids.remember(tokens.ids[:], http.state.call)
        return json_response(
            Tokenized(
                count=len(tokens.ids),
                max_model_len=response.max_model_len,
                tokens=tokens.ids[:],
                token_strs=tokens.tokens[:] if body.return_token_strs else None,
            )
        )

    async def detokenize(self, http: Request) -> Response:
        """Gives the text of token ids."""
        request = await read_body(http, DetokenizeBody, DetokenizeBody.to_request)
        return json_response(Detokenized(prompt=(await self._dispatcher.detokenize(request, http.state.call)).text))

    async def tokenizer_info(self, http: Request) -> Response:
        """Describes the tokenizer of `?model=NAME`, or the default model's: its special tokens and template."""
        request = api.TokenizerInfoRequest(model=http.query_params.get("model", ""))
        return json_response(tokenizer_facts(await self._dispatcher.tokenizer_info(request, http.state.call)))

    async def models(self) -> Response:
        """Lists the names that the models answer to."""
        return json_response(ModelList(object="list", data=list(map(model_card, self._dispatcher.models()))))

    async def model(self, model: str) -> Response:
        """Describes the model of this name."""
        for served in self._dispatcher.models():
            if served.id == model:
                return json_response(model_card(served))
        raise ModelNotFound(f"The model {model[:200]!r} does not exist.", param="model")

    async def cluster(self) -> Response:
        """Lists the cluster's processes and their load."""
        return json_response(ClusterView(members=list(map(cluster_member, await self._dispatcher.members()))))

    async def health(self, http: Request) -> Response:
        """Answers 200 only when a request would be served: for `?model=NAME`, or else for any model."""
        if not self._dispatcher.ready(http.query_params.get("model")):
            raise Unavailable("The cluster is starting, shutting down or missing a service.")
        return json_response(Health(status="ok"))

    async def live(self) -> Response:
        """Answers 200 while this process runs."""
        return json_response(Health(status="ok"))

    async def _count(self, http: Request, kind: type[PromptedBody]) -> int:
        _, request = await read_request(http, kind)
        return len((await self._dispatcher.tokenize(request, http.state.call)).prompts[0].ids)

    async def _build(
        self,
        http: Request,
        kind: type[Building],
        events: Callable[[Building, str], Events],
        build: Callable[[Building, str], ResponseBuilder | MessageBuilder],
    ) -> Response:
        body, request = await read_request(http, kind)
        if hosted := list(dict.fromkeys(body.hosted_tools())):
            log.info("Hosted tools are left out of request %s: %.300r", http.state.call.public_id, hosted)
        responses = self._dispatcher.generate(request, http.state.call)
        if body.stream:
            return EventStream(responses, events(body, http.state.id), http.state.id)

        @asynccontextmanager
        async def reply() -> AsyncIterator[object]:
            builder = build(body, http.state.id)
            async with self._holding.gathered(http.state.call.caller.name, request, responses, builder.add):
                builder.finish()
                yield builder.render()

        return LongJson(reply())

    async def _complete(
        self,
        http: Request,
        kind: type[Completing],
        events: Callable[[Completing, str], Events],
        render: Callable[[Completing, str, WholeReply], object],
    ) -> Response:
        body, request = await read_request(http, kind)
        responses = self._dispatcher.generate(request, http.state.call)
        if body.stream:
            return EventStream(responses, events(body, http.state.id), http.state.id)

        @asynccontextmanager
        async def reply() -> AsyncIterator[object]:
            whole = WholeReply()
            async with self._holding.gathered(http.state.call.caller.name, request, responses, whole.add):
                yield render(body, http.state.id, whole)

        return LongJson(reply())
