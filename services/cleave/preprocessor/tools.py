"""Checks a chat's tools and its choice among them."""

from dataclasses import dataclass
from typing import Any

from cleave.errors import InvalidRequest
from cleave.preprocessor.documents import read_object
from cleave.v1.inference_pb2 import Chat, Tool, ToolChoice


@dataclass(frozen=True)
class ToolFunction:
    name: str
    parameters: dict[str, Any]
    strict: bool
    param: str  # the request field that holds its parameters


@dataclass(frozen=True)
class Tools:
    listed: list[dict[str, Any]]  # all of them, in OpenAI's shape, for the chat template
    callable: list[ToolFunction]  # those that the reply may call
    required: bool
    parallel: bool

    @property
    def enforced(self) -> bool:
        """Whether a grammar must hold the reply's calls."""
        return self.required or len(self.callable) < len(self.listed) or any(each.strict for each in self.callable)


def checked_tools(chat: Chat, *, trained: bool) -> Tools:
    """`trained` tells whether the model has a tool form of its own."""
    functions: dict[str, ToolFunction] = {}
    listed = []
    for index, tool in enumerate(chat.tools):
        field = f"tools[{index}].function"
        if not tool.name or tool.name in functions:
            raise InvalidRequest("Each tool needs a name of its own.", param=f"{field}.name")
        parameters = read_object(tool.parameters, f"{field}.parameters")
        functions[tool.name] = ToolFunction(tool.name, parameters, tool.strict, f"{field}.parameters")
        listed.append(_listing(tool, parameters))

    choice = chat.tool_choice
    parallel = chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls")
    if unknown := set(choice.allowed) - functions.keys():
        raise InvalidRequest(f"tool_choice allows {min(unknown)!r:.80}, which is not in tools.", param="tool_choice")
    allowed = [functions[name] for name in dict.fromkeys(choice.allowed) or functions]
    match choice.mode:
        case ToolChoice.NONE:
            return Tools(listed, [], required=False, parallel=parallel)
        case ToolChoice.AUTO:
            return Tools(listed, allowed, required=False, parallel=parallel)
        case ToolChoice.REQUIRED if functions:
            # An untrained model repeats its call until max_tokens, so it gets several only when they are asked for.
            parallel = parallel and (trained or chat.parallel_tool_calls)
            return Tools(listed, allowed, required=True, parallel=parallel)
        case ToolChoice.NAMED if choice.name in functions:
            return Tools(listed, [functions[choice.name]], required=True, parallel=False)
        case ToolChoice.REQUIRED:
            raise InvalidRequest("tool_choice requires a call, but there are no tools.", param="tool_choice")
        case ToolChoice.NAMED:
            raise InvalidRequest(f"tool_choice names {choice.name!r:.80}, which is not in tools.", param="tool_choice")
    raise InvalidRequest(f"There is no tool_choice mode number {choice.mode}.", param="tool_choice")


def _listing(tool: Tool, parameters: dict[str, Any]) -> dict[str, Any]:
    function: dict[str, Any] = {"name": tool.name}
    if tool.description:
        function["description"] = tool.description
    if tool.parameters:
        function["parameters"] = parameters
    if tool.HasField("strict"):
        function["strict"] = tool.strict
    return {"type": "function", "function": function}
