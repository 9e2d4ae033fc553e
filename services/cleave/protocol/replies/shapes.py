"""The JSON that several replies share. Such types check the code that builds replies, and make the OpenAPI document."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

FinishName = Literal["stop", "length", "tool_calls"]


class PromptDetails(TypedDict):
    cached_tokens: int


class CompletionDetails(TypedDict):
    reasoning_tokens: int


class TokenUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class RankedLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


# Per prompt token, by token id. The first token has none.
PromptLogprobs = list[dict[str, RankedLogprob] | None]


class ReplyPart(TypedDict):
    type: Literal["text", "image"]
    text: NotRequired[str]
    url: NotRequired[str]
    # In a stream: the part's place in the reply. Pieces of one text share it.
    index: NotRequired[int]
