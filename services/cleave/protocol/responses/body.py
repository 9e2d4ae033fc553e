"""The bodies of POST /v1/responses and POST /v1/responses/input_tokens."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, ClassVar

from pydantic import Field

from cleave.protocol import limits
from cleave.protocol.bodies.base import Advice, Body, Bool, Int32, JsonObject, at_most, json_text
from cleave.protocol.bodies.formats import ResponseFormat
from cleave.protocol.bodies.generation import GenerationBody
from cleave.protocol.responses.inputs import Item, LoadedToolsItem, MessageItem
from cleave.protocol.responses.tools import ResponseToolChoice, ResponseTools, Toolbox
from cleave.v1.inference_pb2 import Chat, Content, OutputFormat, Prompt, Request


class TextOptions(Body):
    format: ResponseFormat | None = None


class ReasoningOptions(Body):
    effort: str | None = None


_STATELESS = "this server stores nothing, so send the whole conversation in `input`"


class ResponseBody(GenerationBody):
    unsupported: ClassVar[Advice] = {
        **GenerationBody.unsupported,
        "previous_response_id": _STATELESS,
        "conversation": _STATELESS,
        "prompt": _STATELESS,
        "background": "this server stores nothing, so wait for the reply or stream it",
    }

    input: str | Annotated[list[Item], at_most(limits.MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Int32 | None = None
    tools: ResponseTools | None = None
    tool_choice: ResponseToolChoice | None = None
    parallel_tool_calls: Bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Annotated[list[str], Field(fail_fast=True)] | None = None
    top_logprobs: Int32 | None = None
    metadata: JsonObject | None = None
    chat_template_kwargs: JsonObject | None = None

    @cached_property
    def toolbox(self) -> Toolbox:
        items = self.input if isinstance(self.input, list) else ()
        loaded = (tool for item in items if isinstance(item, LoadedToolsItem) for tool in item.tools)
        return Toolbox(self.tools or (), loaded)

    def hosted_tools(self) -> list[str]:
        return self.toolbox.hosted

    def prompts(self) -> list[Prompt]:
        choice = self.toolbox.choice(self.tool_choice or "auto")
        chat = Chat(
            tools=self.toolbox.offered(choice),
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=json_text(self.chat_template_kwargs, "chat_template_kwargs"),
        )
        if self.instructions:
            chat.messages.add(role="system", content=[Content(text=self.instructions)])
        for item in [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            item.add_to(chat, self.toolbox)
        return [Prompt(chat=chat)]

    def token_limit(self) -> int | None:
        return self.max_output_tokens

    def constraints(self) -> dict[str, OutputFormat]:
        output = self.text.format.to_format("text.format") if self.text and self.text.format else None
        return ({} if output is None else {"text.format": output}) | super().constraints()

    def to_request(self) -> Request:
        request = super().to_request()
        if self.reasoning and self.reasoning.effort:
            request.reasoning.reasoning_effort = self.reasoning.effort
        if self.top_logprobs or "message.output_text.logprobs" in (self.include or ()):
            request.reporting.logprobs = self.top_logprobs or 0
        return request

    def spellings(self) -> Mapping[str, str]:
        return {
            **super().spellings(),
            "messages": "input",
            "tools": "tools",  # in place of a path through `function`, which this body has not
            "max_tokens": "max_output_tokens",
            "logprobs": "top_logprobs",
            "reasoning_effort": "reasoning.effort",
        }


class InputTokensBody(ResponseBody):
    generates: ClassVar[bool] = False

    input: str | Annotated[list[Item], at_most(limits.MESSAGES)] = []  # noqa: RUF012
