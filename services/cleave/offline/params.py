"""How to generate: the offline form of a request's sampling, reasoning and format fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """Each field means what it does in the HTTP API, and is checked when it is used. None takes the default."""

    n: int = 1
    # None: as many as the context has room for.
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    bad_words_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    # How many alternatives to report with each token's logprob. None reports no logprobs.
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    enable_thinking: bool | None = None
    reasoning_max_tokens: int | None = None
    reasoning_effort: str | None = None
    response_max_tokens: int | None = None
    # `thinking_budget`, `think_stop_sentence`, and whatever your own logits processors read.
    logits_processors_args: Mapping[str, Any] | None = None

    response_format: Mapping[str, Any] | None = None
    # One of `json`, `json_object`, `regex`, `choice` and `grammar`.
    structured_outputs: Mapping[str, Any] | None = None

    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    priority: int = 0
