"""The OpenAPI document, made from the types that read the bodies and build the replies."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from fastapi import Response
from pydantic import TypeAdapter

from cleave.gateway.http.middleware import OPEN_PATHS
from cleave.protocol.anthropic.errors import MessageError, is_anthropic
from cleave.protocol.bodies.base import Body, JsonObject
from cleave.protocol.bodies.generation import GenerationBody
from cleave.protocol.replies.errors import ErrorReply

_ERRORS = {
    400: "A field is wrong or over a limit; `param` names it.",
    401: "The API key is missing or wrong.",
    403: "The Origin or the Host is not allowed.",
    404: "The model does not exist.",
    408: "The body came too slowly.",
    413: "The body is too large.",
    429: "The queue is full or the key is over its rate; see Retry-After.",
    500: "A fault of the server's.",
    502: "The image decoder failed.",
    503: "The cluster cannot serve now.",
    504: "The request took longer than --request-timeout.",
}


@dataclass(frozen=True)
class Operation:
    path: str
    endpoint: Callable[..., Awaitable[Response]]
    reply: Any
    body: type[Body] | None = None

    @property
    def method(self) -> str:
        return "GET" if self.body is None else "POST"


def document(operations: Sequence[Operation], *, keys: bool) -> JsonObject:
    kinds = dict.fromkeys(
        [ErrorReply, MessageError, *(kind for each in operations for kind in (each.body, each.reply) if kind)]
    )
    references, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds], ref_template="#/components/schemas/{model}"
    )
    content = {kind: {"application/json": {"schema": references[kind, "validation"]}} for kind in kinds}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Cleave", "version": version("cleave-serve")},
        "paths": {
            each.path.replace(":path", ""): {each.method.lower(): _describe(each, content, keys=keys)}
            for each in operations
        },
        "components": {
            "schemas": definitions["$defs"],
            "securitySchemes": {
                "apiKey": {"type": "http", "scheme": "bearer"},
                "xApiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
            },
        },
    }


def _describe(operation: Operation, content: dict[Any, JsonObject], *, keys: bool) -> JsonObject:
    guarded = keys and operation.path not in OPEN_PATHS
    success: JsonObject = (
        {"text/plain": {"schema": {"type": "string"}}} if operation.reply is str else dict(content[operation.reply])
    )
    errors = {401, 403, 500, 503}
    described: JsonObject = {
        "operationId": operation.endpoint.__name__,
        "summary": inspect.getdoc(operation.endpoint),
        "security": [{"apiKey": []}, {"xApiKey": []}] if guarded else [],
    }
    if operation.body is not None:
        described["requestBody"] = {"required": True, "content": content[operation.body]}
        errors |= {400, 404, 408, 413, 429, 504}
        if issubclass(operation.body, GenerationBody) and operation.body.generates:
            success["text/event-stream"] = {"schema": {"description": "With `stream`: server-sent events."}}
            errors.add(502)
    if "{model" in operation.path:
        described["parameters"] = [{"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}]
        errors.add(404)
    refusal = content[MessageError if is_anthropic(operation.path) else ErrorReply]
    described["responses"] = {"200": {"description": "Success.", "content": success}} | {
        str(status): {"description": _ERRORS[status], "content": refusal}
        for status in sorted(errors if guarded else errors - {401})
    }
    return described
