"""The bodies of POST /v1/rerank, /v1/score and /classify, in Cohere's and vLLM's shapes."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import ConfigDict, Field

from cleave.errors import InvalidRequest
from cleave.protocol import limits
from cleave.protocol.bodies.base import Advice, Body, Bool, Int32, at_most
from cleave.protocol.bodies.prompts import to_prompts
from cleave.protocol.pooling.body import InputBody, PooledBody
from cleave.v1.inference_pb2 import Prompt, Request, Scoring

Texts = str | Annotated[list[str], at_most(limits.PROMPTS)]


class ScoringBody(PooledBody):
    activation: Bool | None = None  # vLLM's earlier name

    def to_request(self) -> Request:
        request = super().to_request()
        activate = self.activation if self.use_activation is None else self.use_activation
        request.scoring.CopyFrom(Scoring(use_activation=activate))
        return request


class ClassifyBody(InputBody, ScoringBody):
    pass


class PairVariables(Body):
    instruction: str | None = None

    model_config = ConfigDict(extra="forbid")  # a pair's template is run once, so it can have no others


class PairsBody(ScoringBody):
    instruction: str | None = None
    chat_template_kwargs: PairVariables | None = None
    max_tokens_per_doc: Annotated[Int32, Field(ge=0)] | None = None  # 0 is none, as in vLLM

    unsupported: ClassVar[Advice] = {
        "max_chunks_per_doc": "split long documents, or give `max_tokens_per_doc`",
        "max_tokens_per_query": "shorten the query, or give `truncate_prompt_tokens`",
    }

    def sides(self) -> tuple[list[str], list[str]]:
        """The queries and the documents."""
        raise NotImplementedError

    def prompts(self) -> list[Prompt]:
        return to_prompts(self.sides()[1])

    def to_request(self) -> Request:
        queries, documents = self.sides()
        for name, texts in (("query", queries), ("documents", documents)):
            if not texts:
                param = self.spellings().get(name, name)
                raise InvalidRequest(f"`{param}` cannot be empty.", param=param)
        request = super().to_request()
        instruction = (self.chat_template_kwargs or self).instruction or self.instruction or ""
        request.scoring.MergeFrom(
            Scoring(queries=queries, instruction=instruction, max_tokens_per_doc=self.max_tokens_per_doc or None)
        )
        return request


class ScoreBody(PairsBody):
    # vLLM has given each side several names.
    text_1: Texts | None = None
    text_2: Texts | None = None
    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None

    def sides(self) -> tuple[list[str], list[str]]:
        first, second = (getattr(self, name) for name in self.spellings().values())
        return [first] if isinstance(first, str) else first or [], [second] if isinstance(second, str) else second or []

    def spellings(self) -> Mapping[str, str]:
        names = {"query": ("text_1", "queries", "data_1"), "documents": ("text_2", "documents", "items", "data_2")}
        return {side: max(own, key=lambda name: getattr(self, name) is not None) for side, own in names.items()}


class TextDocument(Body):
    text: str


class RerankBody(PairsBody):
    query: str
    documents: str | Annotated[list[str | TextDocument], at_most(limits.PROMPTS)]
    top_n: Annotated[Int32, Field(ge=0)] | None = None  # 0 gives all, as in vLLM
    return_documents: Bool | None = None
    rank_fields: list[str] | None = None

    def sides(self) -> tuple[list[str], list[str]]:
        if self.rank_fields not in (None, [], ["text"]):
            raise InvalidRequest("`rank_fields` is not supported: send each document as one text.", param="rank_fields")
        documents = [self.documents] if isinstance(self.documents, str) else self.documents
        return [self.query], [each if isinstance(each, str) else each.text for each in documents]


class RerankV2Body(RerankBody):
    """Cohere's second version cuts long documents unasked."""

    def to_request(self) -> Request:
        request = super().to_request()
        if not self.max_tokens_per_doc:
            request.scoring.max_tokens_per_doc = 4096
        return request
