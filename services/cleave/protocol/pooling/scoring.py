"""The bodies of POST /v1/rerank, /v1/score and /classify, in Cohere's and vLLM's shapes."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import Field

from cleave.errors import InvalidRequest
from cleave.protocol import limits
from cleave.protocol.bodies.base import Advice, Body, Bool, Int32, at_most
from cleave.protocol.bodies.prompts import PlainPrompts, PromptedBody, to_prompts
from cleave.v1.inference_pb2 import Prompt, Request, Scoring

Texts = str | Annotated[list[str], at_most(limits.PROMPTS)]


class ScoringBody(PromptedBody):
    use_activation: Bool | None = None
    activation: Bool | None = None  # vLLM's earlier name

    def to_request(self) -> Request:
        request = super().to_request()
        activate = self.activation if self.use_activation is None else self.use_activation
        request.scoring.CopyFrom(Scoring(use_activation=activate))
        return request


class ClassifyBody(ScoringBody):
    input: PlainPrompts

    def prompts(self) -> list[Prompt]:
        return to_prompts(self.input)

    def spellings(self) -> Mapping[str, str]:
        return {"prompt": "input"}


class PairsBody(ScoringBody):
    instruction: str | None = None
    max_tokens_per_doc: Int32 | None = None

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
        request.scoring.MergeFrom(
            Scoring(queries=queries, instruction=self.instruction or "", max_tokens_per_doc=self.max_tokens_per_doc)
        )
        return request


class ScoreBody(PairsBody):
    # vLLM has given each side three names.
    text_1: Texts | None = None
    text_2: Texts | None = None
    queries: Texts | None = None
    documents: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None

    def sides(self) -> tuple[list[str], list[str]]:
        first, second = (getattr(self, name) for name in self.spellings().values())
        return [first] if isinstance(first, str) else first or [], [second] if isinstance(second, str) else second or []

    def spellings(self) -> Mapping[str, str]:
        names = {"query": ("text_1", "queries", "data_1"), "documents": ("text_2", "documents", "data_2")}
        return {side: max(own, key=lambda name: getattr(self, name) is not None) for side, own in names.items()}


class TextDocument(Body):
    text: str


class RerankBody(PairsBody):
    query: str
    documents: Annotated[list[str | TextDocument], at_most(limits.PROMPTS)]
    top_n: Annotated[Int32, Field(ge=0)] | None = None  # 0 gives all, as in vLLM
    return_documents: Bool | None = None
    rank_fields: list[str] | None = None

    unsupported: ClassVar[Advice] = {"max_chunks_per_doc": "split long documents, or give `max_tokens_per_doc`"}

    def sides(self) -> tuple[list[str], list[str]]:
        if self.rank_fields not in (None, [], ["text"]):
            raise InvalidRequest("`rank_fields` is not supported: send each document as one text.", param="rank_fields")
        return [self.query], [each if isinstance(each, str) else each.text for each in self.documents]


class RerankV2Body(RerankBody):
    """Cohere's second version cuts long documents unasked."""

    def to_request(self) -> Request:
        request = super().to_request()
        if self.max_tokens_per_doc is None:
            request.scoring.max_tokens_per_doc = 4096
        return request
