"""The bodies of POST /tokenize and POST /detokenize."""

from cleave.errors import InvalidRequest
from cleave.protocol.bodies.base import Body, Bool, TokenList
from cleave.protocol.bodies.messages import ConversationFields
from cleave.protocol.bodies.prompts import PromptedBody
from cleave.v1.inference_pb2 import DetokenizeRequest, Prompt, Reasoning, Request


class TokenizeBody(PromptedBody, ConversationFields):
    prompt: str | None = None
    return_token_strs: Bool | None = None
    enable_thinking: Bool | None = None
    reasoning_effort: str | None = None

    def prompts(self) -> list[Prompt]:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("Give either `prompt` or `messages`.", param="prompt")
        return [Prompt(chat=self.to_chat()) if self.prompt is None else Prompt(text=self.prompt)]

    def to_request(self) -> Request:
        request = super().to_request()
        request.reasoning.CopyFrom(
            Reasoning(enable_thinking=self.enable_thinking, reasoning_effort=self.reasoning_effort or "")
        )
        return request


class DetokenizeBody(Body):
    model: str | None = None
    tokens: TokenList

    def to_request(self) -> DetokenizeRequest:
        return DetokenizeRequest(model=self.model or "", tokens=self.tokens)
