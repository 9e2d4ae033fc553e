"""Replies to POST /v1/embeddings and POST /pooling."""

import base64
import struct
import time

from cleave.gateway.http.bodies.pooling import EmbeddingBody, PoolingBody
from cleave.gateway.http.replies.shapes import EmbeddingList, PoolingList, PoolingUsage
from cleave.v1.inference_pb2 import Embedding, EmbedResponse


def embedding_list(body: EmbeddingBody, response: EmbedResponse) -> EmbeddingList:
    return {
        "id": f"embd-{response.id}",
        "object": "list",
        "created": int(time.time()),
        "model": response.model,
        "data": [
            {"object": "embedding", "index": index, "embedding": _encoded(body, embedding)}
            for index, embedding in enumerate(response.embeddings)
        ],
        "usage": _usage(response),
    }


def pooling_list(body: PoolingBody, response: EmbedResponse) -> PoolingList:
    as_rows = body.per_token and body.encoding_format != "base64"
    return {
        "id": f"pool-{response.id}",
        "object": "list",
        "created": int(time.time()),
        "model": response.model,
        "data": [
            {"object": "pooling", "index": index, "data": _rows(embedding) if as_rows else _encoded(body, embedding)}
            for index, embedding in enumerate(response.embeddings)
        ],
        "usage": _usage(response),
    }


def _encoded(body: EmbeddingBody, embedding: Embedding) -> list[float] | str:
    values = embedding.values[:]
    if body.encoding_format == "base64":
        return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()
    return values


def _rows(embedding: Embedding) -> list[list[float]]:
    width = embedding.dimensions
    return [embedding.values[start : start + width] for start in range(0, len(embedding.values), width)]


def _usage(response: EmbedResponse) -> PoolingUsage:
    return {"prompt_tokens": response.usage.prompt_tokens, "total_tokens": response.usage.prompt_tokens}
