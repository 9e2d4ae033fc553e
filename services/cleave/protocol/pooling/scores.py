"""Replies to POST /v1/rerank, /v1/score and /classify."""

import time
from typing import Literal, NotRequired

from typing_extensions import TypedDict

from cleave.protocol.pooling.reply import PoolingUsage, pooling_usage
from cleave.protocol.pooling.scoring import ClassifyBody, RerankBody, ScoreBody
from cleave.protocol.replies.pieces import one_by_one
from cleave.v1.inference_pb2 import EmbedResponse


class RankedText(TypedDict):
    text: str


class RankedDocument(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[RankedText]


class Ranking(TypedDict):
    id: str
    model: str
    system_fingerprint: str
    results: list[RankedDocument]
    usage: PoolingUsage


class ScoreItem(TypedDict):
    object: Literal["score"]
    index: int
    score: float


class ScoreList(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    system_fingerprint: str
    data: list[ScoreItem]
    usage: PoolingUsage


class ClassificationItem(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class ClassificationList(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    system_fingerprint: str
    data: list[ClassificationItem]
    usage: PoolingUsage


def ranking(body: RerankBody, response: EmbedResponse) -> Ranking:
    scores, documents = [each.values[0] for each in response.embeddings], body.sides()[1]

    def result(index: int) -> RankedDocument:
        ranked = RankedDocument(index=index, relevance_score=scores[index])
        if body.return_documents is not False:
            ranked["document"] = {"text": documents[index]}
        return ranked

    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: body.top_n or None]
    return {
        "id": f"rerank-{response.id}",
        "model": response.model,
        "system_fingerprint": response.system_fingerprint,
        "results": one_by_one(map(result, best)),
        "usage": pooling_usage(response),
    }


def score_list(body: ScoreBody, response: EmbedResponse) -> ScoreList:
    return {
        "id": f"score-{response.id}",
        "object": "list",
        "created": int(time.time()),
        "model": response.model,
        "system_fingerprint": response.system_fingerprint,
        "data": [
            {"object": "score", "index": index, "score": each.values[0]}
            for index, each in enumerate(response.embeddings)
        ],
        "usage": pooling_usage(response),
    }


def classification_list(body: ClassifyBody, response: EmbedResponse) -> ClassificationList:
    return {
        "id": f"classify-{response.id}",
        "object": "list",
        "created": int(time.time()),
        "model": response.model,
        "system_fingerprint": response.system_fingerprint,
        "data": one_by_one(
            {"index": index, "label": each.label, "probs": each.values[:], "num_classes": each.dimensions}
            for index, each in enumerate(response.embeddings)
        ),
        "usage": pooling_usage(response),
    }
