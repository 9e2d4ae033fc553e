"""What the offline API returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from cleave.protocol.replies.choices import FINISH_NAMES, stop_reason
from cleave.protocol.replies.shapes import FinishName
from cleave.v1 import inference_pb2 as api


@dataclass(frozen=True, slots=True)
class Logprob:
    token_id: int
    token: str
    # None for a prompt's first token. Minus infinity is given as -9999.
    logprob: float | None
    # 1 for the likeliest token.
    rank: int
    # The likeliest tokens at this position, best first.
    top: list["Logprob"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """In a stream, `id` and `name` come once for each `index`, and the pieces of `arguments` add up."""

    index: int
    id: str
    name: str
    # A JSON object.
    arguments: str


@dataclass(frozen=True, slots=True)
class CompletionOutput:
    """One choice, or in a stream what it has added."""

    index: int
    text: str
    reasoning_content: str
    tool_calls: list[ToolCall]
    # Every generated token, markers and the end token included.
    token_ids: list[int]
    # One per token, when asked for.
    logprobs: list[Logprob]
    # In a stream, the last three are set on the choice's last output.
    finish_reason: FinishName | None
    # The stop string or the id from `stop_token_ids` that ended it.
    stop_reason: str | int | None
    reasoning_tokens: int


@dataclass(frozen=True, slots=True)
class RequestOutput:
    """The reply to one prompt. In a stream, only the first has the prompt's tokens and only the last is finished."""

    # None unless the prompt was given as text.
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprob]
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    finished: bool


@dataclass(frozen=True, slots=True)
class EmbeddingOutput:
    prompt_token_ids: list[int]
    embedding: list[float]


@dataclass(frozen=True, slots=True)
class ScoringOutput:
    prompt_token_ids: list[int]
    score: float

    @property
    def outputs(self) -> Self:
        """vLLM has the score at `outputs.score`."""
        return self


@dataclass(frozen=True, slots=True)
class ClassificationOutput:
    prompt_token_ids: list[int]
    # The likeliest class.
    label: str
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)

    @property
    def outputs(self) -> Self:
        """vLLM has the probabilities at `outputs.probs`."""
        return self


def embedding_output(token_ids: list[int], pooled: api.Embedding) -> EmbeddingOutput:
    return EmbeddingOutput(token_ids, list(pooled.values))


def scoring_output(token_ids: list[int], pooled: api.Embedding) -> ScoringOutput:
    return ScoringOutput(token_ids, pooled.values[0])


def classification_output(token_ids: list[int], pooled: api.Embedding) -> ClassificationOutput:
    return ClassificationOutput(token_ids, pooled.label, list(pooled.values))


def request_output(
    given: object, prompt: api.PromptReport, choices: Iterable[api.Delta], *, finished: bool
) -> RequestOutput:
    return RequestOutput(
        prompt=given if isinstance(given, str) else None,
        prompt_token_ids=list(prompt.token_ids),
        prompt_logprobs=[_logprob(entry) for entry in prompt.logprobs],
        num_cached_tokens=prompt.cached_tokens,
        outputs=[_completion(choice) for choice in choices],
        finished=finished,
    )


def _completion(delta: api.Delta) -> CompletionOutput:
    return CompletionOutput(
        index=delta.index,
        text=delta.text,
        reasoning_content=delta.reasoning,
        tool_calls=[ToolCall(call.index, call.id, call.name, call.arguments) for call in delta.tool_calls],
        token_ids=list(delta.token_ids),
        logprobs=[_logprob(entry) for entry in delta.logprobs],
        finish_reason=FINISH_NAMES.get(delta.finish_reason),
        stop_reason=stop_reason(delta),
        reasoning_tokens=delta.reasoning_tokens,
    )


def _logprob(entry: api.Logprob) -> Logprob:
    logprob = entry.logprob if entry.HasField("logprob") else None
    return Logprob(entry.token_id, entry.token, logprob, entry.rank, [_logprob(other) for other in entry.top])
