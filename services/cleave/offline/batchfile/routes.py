"""The routes that a batch file may name: each one's body, and how its reply is made."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cleave.protocol.bodies.prompts import PromptedBody
from cleave.protocol.chat.body import ChatBody
from cleave.protocol.chat.reply import chat_completion
from cleave.protocol.completions.body import CompletionBody
from cleave.protocol.completions.reply import text_completion
from cleave.protocol.pooling.body import EmbeddingBody, PoolingBody
from cleave.protocol.pooling.reply import embedding_list, pooling_list
from cleave.protocol.pooling.scores import classification_list, ranking, score_list
from cleave.protocol.pooling.scoring import ClassifyBody, RerankBody, RerankV2Body, ScoreBody
from cleave.protocol.replies.whole import WholeReply
from cleave.protocol.responses.body import ResponseBody
from cleave.protocol.responses.reply import ResponseBuilder
from cleave.v1.inference_pb2 import EmbedResponse, GenerateResponse

# Takes each response of a generation, and in the end gives the reply.
Gatherer = tuple[Callable[[GenerateResponse], object], Callable[[], object]]


class Generating(NamedTuple):
    body: type[PromptedBody]
    gatherer: Callable[[Any, str], Gatherer]  # from the body and the request's id


class Pooling(NamedTuple):
    body: type[PromptedBody]
    render: Callable[[Any, EmbedResponse], object]


def _whole(render: Callable[[Any, str, WholeReply], object]) -> Callable[[Any, str], Gatherer]:
    def gatherer(body: Any, request_id: str) -> Gatherer:
        whole = WholeReply()
        return whole.add, lambda: render(body, request_id, whole)

    return gatherer


def _response(body: ResponseBody, request_id: str) -> Gatherer:
    builder = ResponseBuilder(body, request_id)

    def reply() -> object:
        builder.finish()
        return builder.render()

    return builder.add, reply


ROUTES: dict[str, Generating | Pooling] = {
    "/v1/chat/completions": Generating(ChatBody, _whole(chat_completion)),
    "/v1/completions": Generating(CompletionBody, _whole(text_completion)),
    "/v1/responses": Generating(ResponseBody, _response),
    "/v1/embeddings": Pooling(EmbeddingBody, embedding_list),
    "/pooling": Pooling(PoolingBody, pooling_list),
    "/v1/rerank": Pooling(RerankBody, ranking),
    "/v2/rerank": Pooling(RerankV2Body, ranking),
    "/v1/score": Pooling(ScoreBody, score_list),
    "/classify": Pooling(ClassifyBody, classification_list),
}
