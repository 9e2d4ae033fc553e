"""The body of POST /v1/responses, whose items are folded back into chat messages."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from cleave.protocol import limits
from cleave.protocol.bodies.base import Advice, Body, Bool, Int32, JsonObject, at_most, json_text
from cleave.protocol.bodies.formats import JsonObjectFormat, NamedSchema, TextFormat
from cleave.protocol.bodies.generation import GenerationBody
from cleave.protocol.bodies.messages import TOOL_MODES, Function, RefusalPart, ToolMode
from cleave.v1.inference_pb2 import Chat, Content, Message, OutputFormat, Prompt, Request, ToolChoice


class ItemText(Body):
    type: Literal["input_text", "output_text", "text"]
    text: str

    def to_content(self) -> Content:
        return Content(text=self.text)


class ItemImage(Body):
    type: Literal["input_image"]
    image_url: str

    def to_content(self) -> Content:
        return Content(image_url=self.image_url)


ItemPart = Annotated[ItemText | ItemImage | RefusalPart, Field(discriminator="type")]
ItemContent = str | Annotated[list[ItemPart], at_most(limits.CONTENT_PARTS)]


def _contents(content: ItemContent) -> list[Content]:
    return [Content(text=content)] if isinstance(content, str) else [part.to_content() for part in content]


class MessageItem(Body):
    type: Literal["message"] | None = None
    role: str
    content: ItemContent

    def add_to(self, chat: Chat) -> None:
        last = chat.messages[-1] if chat.messages else None
        if self.role == "assistant" and last and last.role == "assistant" and not last.content:
            last.content.extend(_contents(self.content))
        else:
            chat.messages.append(Message(role=self.role, content=_contents(self.content)))


class ThoughtText(Body):
    text: str


ReasoningParts = Annotated[list[ThoughtText], at_most(limits.CONTENT_PARTS)]


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: ReasoningParts | None = None
    summary: ReasoningParts | None = None

    def add_to(self, chat: Chat) -> None:
        if reasoning := "".join(part.text for part in self.content or self.summary or ()):
            chat.messages.add(role="assistant", reasoning_content=reasoning)


class FunctionCallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def add_to(self, chat: Chat) -> None:
        if not chat.messages or chat.messages[-1].role != "assistant":
            chat.messages.add(role="assistant")
        calls = chat.messages[-1].tool_calls
        calls.add(index=len(calls), id=self.call_id, name=self.name, arguments=self.arguments)


class FunctionOutputItem(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: ItemContent

    def add_to(self, chat: Chat) -> None:
        chat.messages.add(role="tool", tool_call_id=self.call_id, content=_contents(self.output))


def _item_type(item: object) -> str:
    """A message may leave its type out."""
    kind = item.get("type") if isinstance(item, dict) else None
    return kind if isinstance(kind, str) else "message"


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[FunctionOutputItem, Tag("function_call_output")],
    Discriminator(_item_type),
]


class ResponseTool(Body):
    type: Literal["function"]


class ResponseFunction(Function, ResponseTool):
    """`type` is checked first, so that a hosted tool is refused for what it is."""


class ChosenFunction(Body):
    type: Literal["function"]
    name: str


class SchemaFormat(NamedSchema):
    type: Literal["json_schema"]


class TextOptions(Body):
    format: Annotated[TextFormat | JsonObjectFormat | SchemaFormat, Field(discriminator="type")] | None = None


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
    tools: Annotated[list[ResponseFunction], at_most(limits.TOOLS)] | None = None
    tool_choice: ToolMode | ChosenFunction | None = None
    parallel_tool_calls: Bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Annotated[list[str], Field(fail_fast=True)] | None = None
    top_logprobs: Int32 | None = None
    metadata: JsonObject | None = None
    chat_template_kwargs: JsonObject | None = None

    def prompts(self) -> list[Prompt]:
        if isinstance(self.tool_choice, ChosenFunction):
            choice = ToolChoice(mode=ToolChoice.NAMED, name=self.tool_choice.name)
        else:
            choice = ToolChoice(mode=TOOL_MODES[self.tool_choice or "auto"])
        chat = Chat(
            tools=[tool.to_tool() for tool in self.tools or ()],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=json_text(self.chat_template_kwargs, "chat_template_kwargs"),
        )
        if self.instructions:
            chat.messages.add(role="system", content=_contents(self.instructions))
        for item in [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            item.add_to(chat)
        return [Prompt(chat=chat)]

    def token_limit(self) -> int | None:
        return self.max_output_tokens

    def constraints(self) -> dict[str, OutputFormat]:
        output = self.text.format.to_format() if self.text and self.text.format else None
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
