"""The gRPC API's Score and Classify. In the cluster both are embedding requests, with a value for each label."""

from cleave.errors import InvalidRequest
from cleave.gateway.call import Call
from cleave.gateway.dispatch import Dispatcher
from cleave.v1.inference_pb2 import ClassifyResponse, Request, ScoreResponse


async def score(dispatcher: Dispatcher, request: Request, call: Call) -> ScoreResponse:
    if not request.scoring.queries:
        raise InvalidRequest("`scoring.queries` cannot be empty.", param="query")
    pooled = await dispatcher.embed(request, call)
    return ScoreResponse(
        id=pooled.id,
        model=pooled.model,
        scores=[each.values[0] for each in pooled.embeddings],
        usage=pooled.usage,
        system_fingerprint=pooled.system_fingerprint,
    )


async def classify(dispatcher: Dispatcher, request: Request, call: Call) -> ClassifyResponse:
    if request.scoring.queries:
        raise InvalidRequest("Classify takes no `scoring.queries`. Call Score.", param="query")
    request.scoring.SetInParent()
    pooled = await dispatcher.embed(request, call)
    return ClassifyResponse(
        id=pooled.id,
        model=pooled.model,
        classifications=[
            ClassifyResponse.Classification(label=each.label, probs=each.values) for each in pooled.embeddings
        ],
        usage=pooled.usage,
        system_fingerprint=pooled.system_fingerprint,
    )
