"""The sampling and reasoning fields of every route that generates."""

from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import ConfigDict, Field

from cleave.protocol import limits
from cleave.protocol.bodies.base import Advice, Body, Bool, Int32, Int64, Number, TokenId, at_most, json_text
from cleave.protocol.bodies.formats import FormatFields
from cleave.protocol.bodies.prompts import PromptedBody
from cleave.v1.inference_pb2 import Reasoning, Reporting, Request, Sampling

# JSON keys are strings, so these token ids are read leniently.
BiasedToken = Annotated[int, Field(ge=-(2**31), le=2**31 - 1)]
LogitBias = Annotated[
    dict[BiasedToken, Number],
    Field(max_length=limits.LOGIT_BIAS, fail_fast=True, json_schema_extra={"propertyNames": {"pattern": r"^\d+$"}}),
]


class ProcessorArguments(Body):
    """Further fields are for the operator's own logits processors."""

    model_config = ConfigDict(extra="allow")

    thinking_budget: Int32 | None = None
    think_stop_sentence: str | None = None


class StreamOptions(Body):
    include_usage: Bool | None = None
    continuous_usage_stats: Bool | None = None


class GenerationBody(PromptedBody, FormatFields):
    unsupported: ClassVar[Advice] = {
        "use_beam_search": "use `n` for several samples",
        "allowed_token_ids": "use `logit_bias` or `guided_choice`",
        "chat_template": "the server takes one with --chat-template",
        "prompt_embeds": "send text or token ids",
        "structural_tag": "use `tools` with `tool_choice`",
        "regex": "use `guided_regex`",
        **dict.fromkeys(("grammar", "ebnf"), "use `guided_grammar`"),
    }
    generates: ClassVar[bool] = True  # False for a body whose tokens are only counted

    stream: Bool | None = None

    temperature: Number | None = None
    top_p: Number | None = None
    top_k: Int32 | None = None
    min_p: Number | None = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    repetition_penalty: Number | None = None
    logit_bias: LogitBias | None = None
    seed: Int64 | None = None
    min_tokens: Int32 | None = None
    stop: str | Annotated[list[str], at_most(limits.STOPS)] | None = None
    stop_token_ids: Annotated[list[TokenId], at_most(limits.STOP_TOKEN_IDS)] | None = None
    bad_words: Annotated[list[str], at_most(limits.BAD_WORDS)] | None = None
    bad_words_token_ids: Annotated[list[TokenId], at_most(limits.BAD_TOKENS)] | None = None
    ignore_eos: Bool | None = None
    include_stop_str_in_output: Bool | None = None
    skip_special_tokens: Bool | None = None

    enable_thinking: Bool | None = None
    reasoning_effort: str | None = None
    reasoning_max_tokens: Int32 | None = None
    thinking_token_budget: Int32 | None = None
    thinking_budget_tokens: Int32 | None = None
    response_max_tokens: Int32 | None = None
    logits_processors_args: ProcessorArguments | None = None

    def to_request(self) -> Request:
        request = super().to_request()
        request.MergeFrom(
            Request(
                sampling=self._sampling(),
                reasoning=self._reasoning(),
                format=self.to_format(),
                reporting=Reporting(
                    include_stop_str_in_output=bool(self.include_stop_str_in_output),
                    skip_special_tokens=self.skip_special_tokens,
                ),
            )
        )
        return request

    def spellings(self) -> Mapping[str, str]:
        return {"response_format": next(iter(self.constraints()), "response_format")}

    def token_limit(self) -> int | None:
        raise NotImplementedError

    def hosted_tools(self) -> list[str]:
        """The types of the tools that are left out, because only the API's own vendor can run them."""
        return []

    def _sampling(self) -> Sampling:
        arguments = self.logits_processors_args.model_dump(exclude_unset=True) if self.logits_processors_args else None
        return Sampling(
            max_tokens=self.token_limit(),
            min_tokens=self.min_tokens or 0,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty or 0,
            frequency_penalty=self.frequency_penalty or 0,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            stop=[self.stop] if isinstance(self.stop, str) and self.stop else self.stop or None,
            stop_token_ids=self.stop_token_ids,
            bad_words=self.bad_words,
            bad_words_token_ids=self.bad_words_token_ids,
            ignore_eos=bool(self.ignore_eos),
            logits_processors_args=json_text(arguments, "logits_processors_args"),
        )

    def _reasoning(self) -> Reasoning:
        arguments = self.logits_processors_args or ProcessorArguments()
        budgets = (arguments.thinking_budget, self.thinking_token_budget, self.thinking_budget_tokens)
        return Reasoning(
            enable_thinking=self.enable_thinking,
            thinking_budget=min((budget for budget in budgets if budget is not None and budget >= 0), default=None),
            reasoning_max_tokens=self.reasoning_max_tokens,
            reasoning_effort=self.reasoning_effort or "",
            think_stop_sentence=arguments.think_stop_sentence or "",
            response_max_tokens=self.response_max_tokens,
        )


class ChoicesBody(GenerationBody):
    """What chat and text completions have beyond the Responses API."""

    n: Int32 | None = None
    stream_options: StreamOptions | None = None
    prompt_logprobs: Int32 | None = None
    return_token_ids: Bool | None = None
    include_logprobs_decode_token: Bool | None = None

    @property
    def running_usage(self) -> bool:
        """Whether every chunk of the stream reports the usage so far."""
        return bool(self.stream and self.stream_options and self.stream_options.continuous_usage_stats)

    @property
    def reports_prompt(self) -> bool:
        """Whether the reply has the prompt's ids, text or logprobs."""
        return bool(self.return_token_ids) or self.prompt_logprobs is not None

    def to_request(self) -> Request:
        request = super().to_request()
        reporting = Reporting(
            prompt_logprobs=self.prompt_logprobs,
            # Before the last response, a prompt's length is known only from its ids.
            return_token_ids=self.return_token_ids or self.running_usage,
            include_logprobs_decode_token=self.include_logprobs_decode_token,
        )
        request.MergeFrom(Request(sampling=Sampling(n=self.n), reporting=reporting))
        return request
