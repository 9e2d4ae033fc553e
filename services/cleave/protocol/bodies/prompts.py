"""The fields of every request that carries prompts, and the four ways to write plain ones."""

from typing import Annotated, cast

from cleave.protocol import limits
from cleave.protocol.bodies.base import Body, Bool, Int32, TokenList, at_most
from cleave.v1.inference_pb2 import Prompt, Request, TokenIds

PlainPrompts = (
    str
    | TokenList
    | Annotated[list[str], at_most(limits.PROMPTS)]
    | Annotated[list[TokenList], at_most(limits.PROMPTS)]
)


def to_prompts(given: str | list[int] | list[str] | list[list[int]]) -> list[Prompt]:
    one = isinstance(given, str) or (given and isinstance(given[0], int))
    each = cast("list[str | list[int]]", [given] if one else given)
    return [Prompt(text=item) if isinstance(item, str) else Prompt(tokens=TokenIds(ids=item)) for item in each]


class PromptedBody(Body):
    model: str | None = None
    priority: Int32 | None = None
    cache_salt: str | None = None
    add_special_tokens: Bool | None = None
    truncate_prompt_tokens: Int32 | None = None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def to_request(self) -> Request:
        request = Request(
            model=self.model or "",
            priority=self.priority or 0,
            cache_salt=self.cache_salt or "",
            add_special_tokens=self.add_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
        )
        for prompt in self.prompts():
            request.prompts.add().CopyFrom(prompt)  # the constructor would serialize it, and parse it again
        return request
