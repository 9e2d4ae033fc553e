"""The routes of rerankers and classifiers."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

from fastapi import Request, Response

from cleave.gateway.dispatch import Dispatcher
from cleave.gateway.http.openapi import Operation
from cleave.gateway.http.reading import read_request
from cleave.gateway.http.sending import LongJson
from cleave.protocol.pooling import scores
from cleave.protocol.pooling.scoring import ClassifyBody, RerankBody, RerankV2Body, ScoreBody, ScoringBody
from cleave.v1.inference_pb2 import EmbedResponse

Scored = TypeVar("Scored", bound=ScoringBody)

_RERANK = "Orders documents by their relevance to a query."
_SCORE = "Scores pairs of texts."


def scoring_operations(dispatcher: Dispatcher) -> list[Operation]:
    def operation(
        path: str, kind: type[Scored], render: Callable[[Scored, EmbedResponse], object], reply: type, summary: str
    ) -> Operation:
        async def endpoint(http: Request) -> Response:
            body, request = await read_request(http, kind)
            return LongJson(nullcontext(render(body, await dispatcher.embed(request, http.state.call))))

        endpoint.__name__, endpoint.__doc__ = path[1:].replace("/", "_"), summary
        return Operation(path, endpoint, reply, kind)

    return [
        operation("/rerank", RerankBody, scores.ranking, scores.Ranking, _RERANK),
        operation("/v1/rerank", RerankBody, scores.ranking, scores.Ranking, _RERANK),
        operation("/v2/rerank", RerankV2Body, scores.ranking, scores.Ranking, f"{_RERANK} Long ones are cut."),
        operation("/score", ScoreBody, scores.score_list, scores.ScoreList, _SCORE),
        operation("/v1/score", ScoreBody, scores.score_list, scores.ScoreList, _SCORE),
        operation("/classify", ClassifyBody, scores.classification_list, scores.ClassificationList, "Labels texts."),
    ]
