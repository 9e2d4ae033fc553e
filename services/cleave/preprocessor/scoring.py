"""Checks that a request is of the kind that its model serves, and makes the jobs of rerankers and classifiers."""

from dataclasses import replace

from cleave.checkpoint.source import Checkpoint
from cleave.errors import ContextLengthExceeded, InvalidRequest
from cleave.preprocessor.pairs import Pair, pair_encoder
from cleave.preprocessor.prompt import TokenRoom
from cleave.settings import Settings
from cleave.text.tokenizer import Tokenizer
from cleave.v1.inference_pb2 import Pooling, Prompt, Request
from cleave.v1.job_pb2 import Job

# Every pair has its own copy of the query, so the size of a request does not bound its work.
MAX_PAIR_TOKENS = 1 << 23


def wrong_kind(name: str, checkpoint: Checkpoint, asked: str) -> InvalidRequest:
    """Names the model, since the request may have named none."""
    if checkpoint.classifier is None:
        does = "generates text" if checkpoint.config.generates else "only makes embeddings"
    elif len(checkpoint.classifier.labels) == 1:
        does = "is a reranker, for /v1/rerank and /v1/score"
    else:
        does = f"is a classifier of {len(checkpoint.classifier.labels)} labels, for /classify"
    return InvalidRequest(f"The model {name} {does}: it cannot {asked}.", param="model")


class Scorer:
    def __init__(self, settings: Settings, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self._name, self._checkpoint = settings.model_names[0], checkpoint
        reranks = checkpoint.classifier is not None and len(checkpoint.classifier.labels) == 1
        self._pairs = pair_encoder(settings, checkpoint, tokenizer) if reranks else None

    def shared_job(self, request: Request) -> Job:
        checkpoint, scoring = self._checkpoint, request.scoring
        if not request.HasField("scoring"):
            raise wrong_kind(self._name, checkpoint, "make embeddings")
        if checkpoint.classifier is None or (scoring.queries and self._pairs is None):
            raise wrong_kind(self._name, checkpoint, "score or rerank" if scoring.queries else "classify")
        if len(scoring.queries) not in (0, 1, len(request.prompts)):
            raise InvalidRequest(
                f"`query` must be one text, or one for each document: there are {len(scoring.queries)} for "
                f"{len(request.prompts)}.",
                param="query",
            )
        if not all(scoring.queries):
            raise InvalidRequest("`query` cannot be empty.", param="query")
        if scoring.HasField("max_tokens_per_doc") and scoring.max_tokens_per_doc < 1:
            raise InvalidRequest("`max_tokens_per_doc` must be at least 1.", param="max_tokens_per_doc")
        activate = scoring.use_activation or not scoring.HasField("use_activation")
        return Job(pooling=Pooling(method=checkpoint.pooling.method, normalize=activate))

    def pair_job(self, request: Request, prompt: Prompt, index: int, room: TokenRoom, tokens_before: int) -> Job:
        assert self._pairs is not None
        scoring, most = request.scoring, request.scoring.max_tokens_per_doc or None
        if not prompt.HasField("text"):
            raise InvalidRequest("`documents` must be texts.", param="documents")
        texts = scoring.queries[index % len(scoring.queries)], prompt.text
        query, document = map(str.lower, texts) if self._checkpoint.lowercase else texts
        room = replace(room, param="documents", truncate=room.truncate or most is not None)
        try:
            job = self._pairs.encode(Pair(query, document, scoring.instruction, most), room)
        except ContextLengthExceeded:
            which = f"the document at index {index}" if len(request.prompts) > 1 else "the document"
            raise ContextLengthExceeded(
                f"This model's maximum context length is {room.context} tokens, and the query and {which} are longer. "
                "Shorten them, or have them cut with `truncate_prompt_tokens` of -1.",
                param=room.param,
            ) from None
        if tokens_before + len(job.token_ids) > MAX_PAIR_TOKENS:
            raise InvalidRequest(
                f"`documents` is over the limit of {MAX_PAIR_TOKENS} tokens, with the query counted for each.",
                param=room.param,
            )
        return job
