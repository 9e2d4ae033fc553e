"""The body of POST /v1/completions."""

from collections.abc import Mapping
from typing import ClassVar

from cleave.errors import InvalidRequest
from cleave.protocol.bodies.base import Advice, Bool, Int32
from cleave.protocol.bodies.generation import ChoicesBody
from cleave.protocol.bodies.prompts import PlainPrompts, to_prompts
from cleave.v1.inference_pb2 import Prompt, Request


class CompletionBody(ChoicesBody):
    unsupported: ClassVar[Advice] = {
        **ChoicesBody.unsupported,
        "suffix": "write the model's fill-in markers into `prompt`",
        "prompt_token_ids": "send them as `prompt`",
    }

    prompt: PlainPrompts
    # OpenAI's default. An explicit null asks for as much as the context holds.
    max_tokens: Int32 | None = 16
    logprobs: Int32 | None = None
    echo: Bool | None = None
    best_of: Int32 | None = None

    @property
    def reports_prompt(self) -> bool:
        return bool(self.echo) or super().reports_prompt

    def prompts(self) -> list[Prompt]:
        return to_prompts(self.prompt)

    def token_limit(self) -> int | None:
        return self.max_tokens

    def to_request(self) -> Request:
        if self.best_of is not None and self.best_of > (self.n or 1):
            raise InvalidRequest("`best_of` above `n` is not supported.", param="best_of")
        request = super().to_request()
        request.reporting.echo = bool(self.echo)
        if self.logprobs is not None:
            request.reporting.logprobs = self.logprobs
            if self.echo and (self.prompt_logprobs is None or 0 <= self.prompt_logprobs < self.logprobs):
                request.reporting.prompt_logprobs = self.logprobs
        return request

    def spellings(self) -> Mapping[str, str]:
        implied = {"prompt_logprobs": "logprobs"} if self.prompt_logprobs is None else {}
        return {**super().spellings(), **implied}
