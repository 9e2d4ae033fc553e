"""The body of POST /v1/chat/completions."""

from collections.abc import Mapping
from typing import ClassVar

from cleave.errors import InvalidRequest
from cleave.protocol.bodies.base import Advice, Bool, Int32, JsonObject
from cleave.protocol.bodies.generation import ChoicesBody
from cleave.protocol.bodies.messages import ConversationFields, Messages
from cleave.protocol.chat.thinking import ThinkingField
from cleave.v1.inference_pb2 import Prompt, Request


class ChatBody(ChoicesBody, ConversationFields):
    unsupported: ClassVar[Advice] = {
        **ChoicesBody.unsupported,
        "functions": "use `tools`",
        "audio": "replies are text",
        "web_search_options": "offer the search as one of `tools`",
        "format": "use `response_format`",
        "echo": "use /v1/completions, or `prompt_logprobs`",
        "prompt_token_ids": "send them as the `prompt` of /v1/completions",
        "disable_chat_template": "send the text to /v1/completions",
    }

    messages: Messages
    max_completion_tokens: Int32 | None = None
    max_tokens: Int32 | None = None
    logprobs: Bool | None = None
    top_logprobs: Int32 | None = None
    thinking: ThinkingField = None
    reasoning: ThinkingField = None
    text: JsonObject | str | None = None

    def prompts(self) -> list[Prompt]:
        return [Prompt(chat=self.to_chat())]

    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def to_request(self) -> Request:
        request = super().to_request()
        if isinstance(self.text, dict) and self.text.get("format") not in (None, {"type": "text"}):
            raise InvalidRequest("`text.format` is not read in a chat: use `response_format`.", param="text.format")
        for options in filter(None, (self.thinking, self.reasoning)):
            options.fill(request.reasoning)
        if self.logprobs:
            request.reporting.logprobs = self.top_logprobs or 0
        elif self.top_logprobs:
            raise InvalidRequest("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
        return request

    def spellings(self) -> Mapping[str, str]:
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return {**super().spellings(), "max_tokens": limit, "logprobs": "top_logprobs"}
