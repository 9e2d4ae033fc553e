"""Replies to POST /v1/embeddings and POST /pooling."""

import base64
import struct
import time
from collections.abc import Iterator
from typing import Literal

from typing_extensions import TypedDict

from cleave.protocol.pooling.body import EmbeddingBody, PoolingBody
from cleave.protocol.replies.pieces import Runs, long_list, long_string, one_by_one
from cleave.v1.inference_pb2 import Embedding, EmbedResponse

# Values in one piece of base64: a multiple of 3, so that no piece but the last is padded.
_RUN = 3 << 12


class PoolingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingItem(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    system_fingerprint: str
    data: list[EmbeddingItem]
    usage: PoolingUsage


class PoolingItem(TypedDict):
    object: Literal["pooling"]
    index: int
    data: list[float] | list[list[float]] | str


class PoolingList(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    system_fingerprint: str
    data: list[PoolingItem]
    usage: PoolingUsage


def embedding_list(body: EmbeddingBody, response: EmbedResponse) -> EmbeddingList:
    return {
        "id": f"embd-{response.id}",
        "object": "list",
        "created": int(time.time()),
        "model": response.model,
        "system_fingerprint": response.system_fingerprint,
        "data": one_by_one(
            {"object": "embedding", "index": index, "embedding": _encoded(body, embedding)}
            for index, embedding in enumerate(response.embeddings)
        ),
        "usage": pooling_usage(response),
    }


def pooling_list(body: PoolingBody, response: EmbedResponse) -> PoolingList:
    as_rows = body.per_token and body.encoding_format != "base64"
    return {
        "id": f"pool-{response.id}",
        "object": "list",
        "created": int(time.time()),
        "model": response.model,
        "system_fingerprint": response.system_fingerprint,
        "data": one_by_one(
            {"object": "pooling", "index": index, "data": _rows(embedding) if as_rows else _encoded(body, embedding)}
            for index, embedding in enumerate(response.embeddings)
        ),
        "usage": pooling_usage(response),
    }


def _encoded(body: EmbeddingBody, embedding: Embedding) -> list[float] | str:
    return long_string(_base64(embedding)) if body.encoding_format == "base64" else embedding.values[:]


def _base64(embedding: Embedding) -> Iterator[bytes]:
    for values in _slices(embedding, _RUN):
        yield base64.b64encode(struct.pack(f"<{len(values)}f", *values))


def _rows(embedding: Embedding) -> list[list[float]]:
    return long_list(Runs(_slices(embedding, embedding.dimensions), 1))


def _slices(embedding: Embedding, size: int) -> Iterator[list[float]]:
    values = embedding.values
    return (values[start : start + size] for start in range(0, len(values), size))


def pooling_usage(response: EmbedResponse) -> PoolingUsage:
    return {"prompt_tokens": response.usage.prompt_tokens, "total_tokens": response.usage.prompt_tokens}
