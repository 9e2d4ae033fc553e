"""The items of a request's `input`, which are folded back into chat messages."""

from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag

from cleave.protocol import limits
from cleave.protocol.bodies.base import Body, at_most, json_text
from cleave.protocol.bodies.messages import PastArguments, RefusalPart
from cleave.protocol.responses.tools import CUSTOM_INPUT, SEARCH, ResponseTools, Toolbox
from cleave.v1.inference_pb2 import Chat, Content, Message

# What OpenAI's own tools left in a conversation that began there.
_HOSTED_ITEMS = {"web_search_call", "file_search_call", "image_generation_call", "code_interpreter_call"}
_HOSTED_ITEMS |= {"mcp_list_tools", "mcp_call", "mcp_approval_request", "mcp_approval_response"}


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

    def add_to(self, chat: Chat, tools: Toolbox) -> None:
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

    def add_to(self, chat: Chat, tools: Toolbox) -> None:
        if reasoning := "".join(part.text for part in self.content or self.summary or ()):
            chat.messages.add(role="assistant", reasoning_content=reasoning)


class AgentMessageItem(Body):
    """From one of Codex's agents to another."""

    type: Literal["agent_message"]
    content: ItemContent

    def add_to(self, chat: Chat, tools: Toolbox) -> None:
        chat.messages.add(role="user", content=_contents(self.content))


def _add_call(chat: Chat, call_id: str, name: str, arguments: str) -> None:
    if not chat.messages or chat.messages[-1].role != "assistant":
        chat.messages.add(role="assistant")
    calls = chat.messages[-1].tool_calls
    calls.add(index=len(calls), id=call_id, name=name, arguments=arguments)


class FunctionCallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: PastArguments = None

    def add_to(self, chat: Chat, tools: Toolbox) -> None:
        _add_call(chat, self.call_id, tools.name_of(self.namespace, self.name), json_text(self.arguments, "input"))


class CustomCallItem(Body):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    def add_to(self, chat: Chat, tools: Toolbox) -> None:
        arguments = json_text({CUSTOM_INPUT: self.input}, "input")
        _add_call(chat, self.call_id, tools.name_of(self.namespace, self.name), arguments)


class CallOutputItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: ItemContent

    def add_to(self, chat: Chat, tools: Toolbox) -> None:
        chat.messages.add(role="tool", tool_call_id=self.call_id, content=_contents(self.output))


class SearchCallItem(Body):
    """Without a `call_id`, the search was a hosted one."""

    type: Literal["tool_search_call"]
    call_id: str | None = None
    arguments: PastArguments = None

    def add_to(self, chat: Chat, tools: Toolbox) -> None:
        if self.call_id:
            _add_call(chat, self.call_id, SEARCH, json_text(self.arguments, "input"))


class LoadedToolsItem(Body):
    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    tools: ResponseTools

    def add_to(self, chat: Chat, tools: Toolbox) -> None:
        if self.call_id:
            found = f"These tools can now be called: {', '.join(tools.names_in(self.tools)) or 'none'}."
            chat.messages.add(role="tool", tool_call_id=self.call_id, content=_contents(found))


class HostedItem(Body):
    type: Annotated[str, Field(json_schema_extra={"enum": [*sorted(_HOSTED_ITEMS)]})]

    def add_to(self, chat: Chat, tools: Toolbox) -> None:
        """It is left out, as its tool is."""


def _item_type(item: object) -> str:
    """A message may leave its type out."""
    kind = item.get("type") if isinstance(item, dict) else None
    return "message" if not isinstance(kind, str) else "web_search_call" if kind in _HOSTED_ITEMS else kind


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[AgentMessageItem, Tag("agent_message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[CallOutputItem, Tag("function_call_output")]
    | Annotated[CustomCallItem, Tag("custom_tool_call")]
    | Annotated[CallOutputItem, Tag("custom_tool_call_output")]
    | Annotated[SearchCallItem, Tag("tool_search_call")]
    | Annotated[LoadedToolsItem, Tag("tool_search_output")]
    | Annotated[LoadedToolsItem, Tag("additional_tools")]
    | Annotated[HostedItem, Tag("web_search_call")],
    Discriminator(_item_type),
]
