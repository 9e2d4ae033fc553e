"""The tools of a Messages request, and the choice among them."""

from typing import Literal

from cleave.errors import InvalidRequest
from cleave.protocol.bodies.base import Body, Bool, JsonObject, json_text
from cleave.v1.inference_pb2 import Tool, ToolChoice

_MODES = {"auto": ToolChoice.AUTO, "any": ToolChoice.REQUIRED, "tool": ToolChoice.NAMED, "none": ToolChoice.NONE}


class MessageTool(Body):
    """One with a `type` of Anthropic's runs on their servers, or has a schema that only their models know."""

    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    strict: Bool | None = None
    defer_loading: Bool | None = None

    @property
    def hosted(self) -> bool:
        return self.type not in (None, "custom") and self.input_schema is None

    def to_tool(self) -> Tool:
        parameters = json_text(self.input_schema, "tools")
        return Tool(name=self.name or "", description=self.description or "", parameters=parameters, strict=self.strict)


class ChangedTool(Body):
    name: str | None = None
    definition: MessageTool | None = None


class ToolChange(Body):
    """A block by which a tool comes or goes in the middle of a conversation."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class MessageToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: Bool | None = None

    def to_choice(self, tools: list[MessageTool]) -> ToolChoice:
        meant = [tool for tool in tools if self.type == "any" or (self.type == "tool" and tool.name == self.name)]
        if meant and all(tool.hosted for tool in meant):
            raise InvalidRequest(
                f"`tool_choice` demands {meant[0].type!r:.80}, a hosted tool, which this server does not have.",
                param="tool_choice",
            )
        return ToolChoice(mode=_MODES[self.type], name=self.name or "")
