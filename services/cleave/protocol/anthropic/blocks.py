"""The content blocks of a request's messages, and how they become chat messages."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal

from pydantic import Field

from cleave.protocol import limits
from cleave.protocol.anthropic.tools import ToolChange
from cleave.protocol.bodies.base import Body, Bool, at_most, json_text
from cleave.protocol.bodies.messages import PastArguments
from cleave.v1.inference_pb2 import Content, Message


class TextBlock(Body):
    type: Literal["text"]
    text: str

    def contents(self) -> list[Content]:
        return [Content(text=self.text)]


class Base64Source(Body):
    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(Body):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, Field(discriminator="type")]

    def contents(self) -> list[Content]:
        return [Content(image_url=self.source.url)]


class TextSource(Body):
    type: Literal["text"]
    content: str = Field(alias="data")


class ContentSource(Body):
    type: Literal["content"]
    content: (
        str
        | Annotated[list[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]], at_most(limits.CONTENT_PARTS)]
    )


class DocumentBlock(Body):
    """Of text. A PDF has another kind of source."""

    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, Field(discriminator="type")]
    title: str | None = None
    context: str | None = None

    def contents(self) -> list[Content]:
        return [Content(text=text) for text in (self.title, self.context) if text] + contents(self.source.content)


TextBlocks = Annotated[list[TextBlock], at_most(limits.CONTENT_PARTS)]


class SearchResultBlock(Body):
    type: Literal["search_result"]
    title: str
    source: str
    content: TextBlocks

    def contents(self) -> list[Content]:
        return [Content(text=f"{self.title} ({self.source})"), *contents(self.content)]


class ToolReferenceBlock(Body):
    type: Literal["tool_reference"]
    tool_name: str

    def contents(self) -> list[Content]:
        return [Content(text=f"The tool {self.tool_name} can now be called.")]


Shown = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


def contents(given: str | Sequence[Shown]) -> list[Content]:
    return [Content(text=given)] if isinstance(given, str) else [part for block in given for part in block.contents()]


class ThinkingBlock(Body):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: PastArguments = None


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: (
        str | Annotated[list[Annotated[Shown, Field(discriminator="type")]], at_most(limits.CONTENT_PARTS)] | None
    ) = None
    is_error: Bool | None = None

    def to_message(self) -> Message:
        failed = [Content(text="Error:")] if self.is_error else []
        return Message(role="tool", tool_call_id=self.tool_use_id, content=failed + contents(self.content or ""))


class HostedBlock(Body):
    """What only Anthropic's servers make or read. It is left out, as their tools are."""

    type: Literal[
        "redacted_thinking",
        "server_tool_use",
        "web_search_tool_result",
        "web_fetch_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "advisor_tool_result",
        "mcp_tool_use",
        "mcp_tool_result",
        "mcp_tool_listing",
        "fallback",
    ]


Block = Annotated[
    Shown | ThinkingBlock | ToolUseBlock | ToolResultBlock | ToolChange | HostedBlock, Field(discriminator="type")
]


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], at_most(limits.CONTENT_PARTS)] | None = None

    @property
    def blocks(self) -> list[Block]:
        return [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content or []


def chat_messages(messages: Iterable[InputMessage]) -> Iterator[Message]:
    """Neighbours of one role are one turn. Its tool results come first, each as a message of its own."""
    for role, turn in groupby(messages, key=lambda message: message.role):
        blocks = [block for message in turn for block in message.blocks]
        results = [block.to_message() for block in blocks if isinstance(block, ToolResultBlock)]
        yield from results
        message = Message(
            role=role,
            content=contents([block for block in blocks if isinstance(block, Shown)]),
            reasoning_content="".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)),
        )
        for index, call in enumerate(block for block in blocks if isinstance(block, ToolUseBlock)):
            message.tool_calls.add(index=index, id=call.id, name=call.name, arguments=json_text(call.input, "messages"))
        if message.content or message.reasoning_content or message.tool_calls or (role == "user" and not results):
            yield message
