"""The bodies of POST /v1/embeddings and POST /pooling."""

from collections.abc import Mapping
from typing import Literal

from cleave.errors import InvalidRequest
from cleave.protocol.bodies.base import Bool, Int32
from cleave.protocol.bodies.messages import ConversationFields
from cleave.protocol.bodies.prompts import PlainPrompts, PromptedBody, to_prompts
from cleave.v1.inference_pb2 import Pooling, Prompt, Request

_METHODS = {"mean": Pooling.MEAN, "cls": Pooling.CLS, "last": Pooling.LAST, "max": Pooling.MAX, "all": Pooling.ALL}


class PooledBody(PromptedBody):
    use_activation: Bool | None = None
    truncation_side: Literal["right"] | None = None


class InputBody(PooledBody, ConversationFields):
    input: PlainPrompts | None = None

    def prompts(self) -> list[Prompt]:
        if (self.input is None) == (self.messages is None):
            raise InvalidRequest("Give either `input` or `messages`.", param="input")
        if self.input is not None:
            return to_prompts(self.input)
        chat = self.to_chat()
        # Nothing is generated, so no assistant turn is opened unless asked for.
        chat.add_generation_prompt = bool(self.add_generation_prompt)
        return [Prompt(chat=chat)]

    def spellings(self) -> Mapping[str, str]:
        return {} if self.input is None else {"prompt": "input"}


class EmbeddingBody(InputBody):
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32"] | None = None
    endianness: Literal["native", "little"] | None = None
    dimensions: Int32 | None = None
    normalize: Bool | None = None

    @property
    def ids_in_doubt(self) -> bool:
        """Whether the body could be LangChain's, with OpenAI's token ids."""
        lists = isinstance(self.input, list) and all(isinstance(item, list) and item for item in self.input)
        return lists and bool(self.input) and self.add_special_tokens is None

    def to_request(self) -> Request:
        request = super().to_request()
        normalize = self.use_activation if self.normalize is None else self.normalize  # vLLM's later name
        request.pooling.CopyFrom(Pooling(dimensions=self.dimensions, normalize=normalize))
        return request


class PoolingBody(EmbeddingBody):
    task: Literal["embed", "token_embed"] | None = None
    pooling_type: Literal["mean", "cls", "last", "max", "all"] | None = None

    @property
    def per_token(self) -> bool:
        return self.task == "token_embed" or self.pooling_type == "all"

    def to_request(self) -> Request:
        if self.task and self.pooling_type and (self.task == "token_embed") != (self.pooling_type == "all"):
            raise InvalidRequest("`pooling_type` all goes with `task` token_embed, and only it.", param="pooling_type")
        request = super().to_request()
        if method := "all" if self.per_token else self.pooling_type:
            request.pooling.method = _METHODS[method]
        return request
