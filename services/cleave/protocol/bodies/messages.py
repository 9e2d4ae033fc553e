"""A conversation in the Chat Completions form: messages, their parts, and tools."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field, field_validator, model_validator

from cleave.protocol import limits
from cleave.protocol.bodies.base import Body, Bool, Int64, JsonObject, Number, at_most, json_text
from cleave.protocol.bodies.fastdeploy import with_fastdeploy_fields
from cleave.v1.inference_pb2 import Chat, Content, Message, Tool, ToolCall, ToolChoice

ToolMode = Literal["auto", "none", "required"]
TOOL_MODES = {"auto": ToolChoice.AUTO, "none": ToolChoice.NONE, "required": ToolChoice.REQUIRED}
# Of an earlier call: JSON text, or whatever value a client made of it.
PastArguments = str | JsonObject | list[Any] | Bool | Int64 | Number | None


class TextPart(Body):
    type: Literal["text", "input_text", "output_text"]
    text: str

    def to_content(self) -> Content:
        return Content(text=self.text)


class RefusalPart(Body):
    type: Literal["refusal"]
    refusal: str

    def to_content(self) -> Content:
        return Content(text=self.refusal)


class MediaUrl(Body):
    url: str


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: MediaUrl | str

    def to_content(self) -> Content:
        return Content(image_url=_url(self.image_url))


class VideoPart(Body):
    type: Literal["video_url"]
    video_url: MediaUrl | str

    def to_content(self) -> Content:
        return Content(video_url=_url(self.video_url))


def _url(source: MediaUrl | str) -> str:
    return source if isinstance(source, str) else source.url


class ThinkingPart(Body):
    """An earlier turn's reasoning: a text for Anthropic, a list of parts for Mistral, and `text` for others."""

    type: Literal["thinking", "reasoning", "redacted_thinking"]
    thinking: str | Annotated[list[TextPart], at_most(limits.CONTENT_PARTS)] | None = None
    text: str | None = None

    def to_text(self) -> str:
        given = self.thinking or self.text or ""
        return given if isinstance(given, str) else "".join(part.text for part in given)


ContentPart = Annotated[TextPart | RefusalPart | ImagePart | VideoPart | ThinkingPart, Field(discriminator="type")]


class CalledFunction(Body):
    name: str
    arguments: PastArguments = None


class PastToolCall(Body):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction

    def to_call(self, index: int) -> ToolCall:
        arguments = json_text(self.function.arguments, "messages")
        return ToolCall(index=index, id=self.id or "", name=self.function.name, arguments=arguments)


class ChatMessage(Body):
    role: str
    content: str | Annotated[list[ContentPart], at_most(limits.CONTENT_PARTS)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[PastToolCall], at_most(limits.TOOL_CALLS)] | None = None
    tool_call_id: str | None = None

    def to_message(self) -> Message:
        parts = [] if isinstance(self.content, str) else self.content or []
        content = [part.to_content() for part in parts if not isinstance(part, ThinkingPart)]
        thought = "".join(part.to_text() for part in parts if isinstance(part, ThinkingPart))
        if isinstance(self.content, str):
            content = [Content(text=self.content)]
        elif thought and self.role != "assistant":  # templates show no other role's reasoning
            content.insert(0, Content(text=thought))
        return Message(
            role=self.role,
            content=content,
            name=self.name or "",
            reasoning_content=self.reasoning_content or self.reasoning or (thought if self.role == "assistant" else ""),
            tool_calls=[call.to_call(index) for index, call in enumerate(self.tool_calls or ())],
            tool_call_id=self.tool_call_id or "",
        )


class Function(Body):
    name: str
    description: str | None = None
    parameters: JsonObject | None = Field(None, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: Bool | None = None

    @field_validator("parameters", mode="before")
    @classmethod
    def _empty_list_as_none(cls, given: object) -> object:
        """PHP and Lua write an empty object so."""
        return None if given == [] else given

    def to_tool(self) -> Tool:
        parameters = json_text(self.parameters, "tools")
        return Tool(name=self.name, description=self.description or "", parameters=parameters, strict=self.strict)


class FunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedFunctions(Body):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], at_most(limits.TOOLS), Field(min_length=1)]


class AllowedToolChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedFunctions


Messages = Annotated[list[ChatMessage], at_most(limits.MESSAGES)]


class ConversationFields(Body):
    """The fields that go to the chat template. Routes that also take plain text leave `messages` out."""

    messages: Messages | None = None
    tools: Annotated[list[FunctionTool], at_most(limits.TOOLS)] | None = None
    tool_choice: ToolMode | NamedTool | AllowedToolChoice | None = None
    parallel_tool_calls: Bool | None = None
    add_generation_prompt: Bool | None = None
    continue_final_message: Bool | None = None
    chat_template_kwargs: JsonObject | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_fastdeploys(cls, data: object) -> object:
        return with_fastdeploy_fields(data) if isinstance(data, dict) else data

    def to_chat(self) -> Chat:
        if isinstance(self.tool_choice, NamedTool):
            choice = ToolChoice(mode=ToolChoice.NAMED, name=self.tool_choice.function.name)
        elif isinstance(self.tool_choice, AllowedToolChoice):
            allowed = self.tool_choice.allowed_tools
            choice = ToolChoice(mode=TOOL_MODES[allowed.mode], allowed=[tool.function.name for tool in allowed.tools])
        else:
            choice = ToolChoice(mode=TOOL_MODES[self.tool_choice or "auto"])
        return Chat(
            messages=[message.to_message() for message in self.messages or ()],
            tools=[tool.function.to_tool() for tool in self.tools or ()],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=bool(self.continue_final_message),
            chat_template_kwargs=json_text(self.chat_template_kwargs, "chat_template_kwargs"),
        )
