"""The bodies of POST /v1/messages and POST /v1/messages/count_tokens."""

from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from cleave.protocol import limits
from cleave.protocol.anthropic.blocks import (
    Block,
    InputMessage,
    TextBlocks,
    ToolReferenceBlock,
    ToolResultBlock,
    chat_messages,
    contents,
)
from cleave.protocol.anthropic.errors import ThreadNotFound
from cleave.protocol.anthropic.tools import MessageTool, MessageToolChoice, ToolChange
from cleave.protocol.bodies.base import Advice, Body, Int32, JsonObject, at_most, json_text
from cleave.protocol.bodies.generation import GenerationBody
from cleave.v1.inference_pb2 import Chat, OutputFormat, Prompt, Reasoning, Request

# Claude Code's first system block. It is for Anthropic's servers, and its changes would spoil the prefix cache.
_BILLING = "x-anthropic-billing-header:"


class ThinkingBudget(Body):
    type: Literal["enabled"]
    budget_tokens: Annotated[Int32, Field(ge=0)]


class ThinkingMode(Body):
    type: Literal["disabled", "adaptive", "between_tools"]


class MessageFormat(Body):
    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    effort: str | None = None
    format: MessageFormat | None = None


class MessageThread(Body):
    type: Literal["create", "continue"]


class MessagesBody(GenerationBody):
    unsupported: ClassVar[Advice] = {**GenerationBody.unsupported, "compaction": "ask for a summary in a message"}

    messages: Annotated[list[InputMessage], at_most(limits.MESSAGES)]
    system: str | TextBlocks | None = None
    max_tokens: Int32 | None = None
    stop_sequences: Annotated[list[str], at_most(limits.STOPS)] | None = None
    tools: Annotated[list[MessageTool], at_most(limits.TOOLS)] | None = None
    tool_choice: MessageToolChoice | None = None
    mcp_servers: Annotated[list[JsonObject], at_most(limits.TOOLS)] | None = None
    thinking: Annotated[ThinkingBudget | ThinkingMode, Field(discriminator="type")] | None = None
    output_config: OutputConfig | None = None
    output_format: MessageFormat | None = None
    thread: MessageThread | None = None
    chat_template_kwargs: JsonObject | None = None

    def hosted_tools(self) -> list[str]:
        return [tool.type or "" for tool in self.tools or () if tool.hosted] + ["mcp_servers"] * bool(self.mcp_servers)

    def prompts(self) -> list[Prompt]:
        if self.thread and self.thread.type == "continue":
            raise ThreadNotFound("This server stores no `thread`, so send the whole conversation.", param="thread")
        choice = self.tool_choice or MessageToolChoice(type="auto")
        serial = choice.disable_parallel_tool_use
        chat = Chat(
            tools=[tool.to_tool() for tool in self._offered_tools(choice)],
            tool_choice=choice.to_choice(self.tools or []),
            parallel_tool_calls=None if serial is None else not serial,
            chat_template_kwargs=json_text(self.chat_template_kwargs, "chat_template_kwargs"),
        )
        system = contents(self.system or [])
        if system := [part for part in system if not part.text.startswith(_BILLING) or "\n" in part.text]:
            chat.messages.add(role="system", content=system)
        chat.messages.extend(chat_messages(self.messages))
        # A last message of the assistant's is the beginning of the reply.
        if chat.messages and (last := chat.messages[-1]).role == "assistant" and not last.tool_calls:
            if last.reasoning_content or any(part.text for part in last.content):
                chat.continue_final_message = True
            else:
                del chat.messages[-1]
        return [Prompt(chat=chat)]

    def token_limit(self) -> int | None:
        return self.max_tokens

    def constraints(self) -> dict[str, OutputFormat]:
        given = {"output_config.format": self.output_config and self.output_config.format}
        given["output_format"] = self.output_format
        own = {
            name: OutputFormat(json_schema=json_text(each.json_schema, name)) for name, each in given.items() if each
        }
        return own | super().constraints()

    def to_request(self) -> Request:
        request = super().to_request()
        request.sampling.stop.extend(self.stop_sequences or ())
        request.sampling.fit_max_tokens = True
        request.reporting.return_token_ids = bool(self.stream)  # the first event has the prompt's length
        self._set_thinking(request.reasoning)
        return request

    def spellings(self) -> Mapping[str, str]:
        names = {"stop": "stop_sequences", "tools": "tools", "reasoning_effort": "output_config.effort"}
        return {**super().spellings(), **names}

    def _set_thinking(self, reasoning: Reasoning) -> None:
        effort = self.output_config and self.output_config.effort
        if isinstance(self.thinking, ThinkingBudget):
            reasoning.enable_thinking, reasoning.thinking_budget = True, self.thinking.budget_tokens
        elif self.thinking and self.thinking.type == "disabled":
            reasoning.reasoning_effort = "none"
        elif self.thinking or effort:
            reasoning.enable_thinking = True
            reasoning.reasoning_effort = effort or reasoning.reasoning_effort
        elif not reasoning.ByteSize() and "enable_thinking" not in (self.chat_template_kwargs or ()):
            reasoning.enable_thinking = False  # clients that did not ask take the first block for the answer

    def _offered_tools(self, choice: MessageToolChoice) -> list[MessageTool]:
        """A deferred tool waits until the conversation names it, unless the search that would do so is left out."""
        tools = [tool for tool in self.tools or () if not tool.hosted]
        searchable = any(not tool.defer_loading for tool in tools)
        searchable &= not any(kind.startswith("tool_search") for kind in self.hosted_tools())
        offered, defined = {choice.name: True}, {}
        for block in self._blocks():
            if isinstance(block, ToolReferenceBlock):
                offered[block.tool_name] = True
            elif isinstance(block, ToolChange):
                if (new := block.tool.definition) and not new.hosted:
                    defined[new.name] = new
                offered[new.name if new else block.tool.name] = block.type == "tool_addition"
        tools = [tool for tool in tools if tool.name not in defined] + list(defined.values())
        return [tool for tool in tools if offered.get(tool.name, not (searchable and tool.defer_loading))]

    def _blocks(self) -> Iterator[Block]:
        for block in (block for message in self.messages for block in message.blocks):
            yield block
            if isinstance(block, ToolResultBlock) and isinstance(block.content, list):
                yield from block.content


class MessageTokensBody(MessagesBody):
    generates: ClassVar[bool] = False
