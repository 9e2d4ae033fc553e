"""The tools of a response. The model sees each as a plain function, and its calls are given back as the tool's own."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import ConfigDict, Discriminator, Field, Tag

from cleave.errors import InvalidRequest
from cleave.protocol import limits
from cleave.protocol.bodies.base import Body, Bool, JsonObject, at_most, json_text
from cleave.protocol.bodies.messages import TOOL_MODES, Function, ToolMode
from cleave.v1.inference_pb2 import Tool, ToolChoice

CUSTOM_INPUT = "input"  # the one parameter that a custom tool has for the model
SEARCH = "tool_search"

Name = Annotated[str, Field(max_length=limits.NAME_LENGTH)]


class ResponseFunction(Function):
    type: Literal["function"]
    defer_loading: Bool | None = None


class CustomFormat(Body):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomTool(Body):
    """It takes text instead of JSON."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: CustomFormat | None = None
    defer_loading: Bool | None = None

    def to_tool(self) -> Tool:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if self.format and self.format.definition and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition})$"
        elif self.format and self.format.definition:
            text["description"] += f" It must follow this Lark grammar:\n{self.format.definition}"
        parameters = json_text(
            {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}, "tools"
        )
        strict = "pattern" in text or None
        return Tool(name=self.name, description=self.description or "", parameters=parameters, strict=strict)


class ToolSearch(Body):
    """The client's own search among its deferred tools."""

    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str | None = None
    parameters: JsonObject | None = None

    @property
    def name(self) -> str:
        return SEARCH

    def to_tool(self) -> Tool:
        return Tool(name=SEARCH, description=self.description or "", parameters=json_text(self.parameters, "tools"))


class Namespace(Body):
    type: Literal["namespace"]
    name: Name
    description: str | None = None
    tools: Annotated[list[Annotated[ResponseFunction | CustomTool, Field(discriminator="type")]], at_most(limits.TOOLS)]


class HostedTool(Body):
    """It runs on OpenAI's servers, or has a schema that only their models know."""

    model_config = ConfigDict(extra="allow")

    type: str


def _tool_type(tool: object) -> str:
    given = tool if isinstance(tool, dict) else getattr(tool, "__dict__", {})
    kind = given.get("type")
    own = kind in ("function", "custom", "namespace") or (kind == SEARCH and given.get("execution") == "client")
    return f"{kind} tool" if own else "hosted tool"


ResponseTool = Annotated[
    Annotated[ResponseFunction, Tag("function tool")]
    | Annotated[CustomTool, Tag("custom tool")]
    | Annotated[Namespace, Tag("namespace tool")]
    | Annotated[ToolSearch, Tag("tool_search tool")]
    | Annotated[HostedTool, Tag("hosted tool")],
    Discriminator(_tool_type),
]
ResponseTools = Annotated[list[ResponseTool], at_most(limits.TOOLS)]


class ChosenTool(Body):
    type: str
    name: str | None = None
    namespace: str | None = None


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] | None = None
    tools: Annotated[list[ChosenTool], at_most(limits.TOOLS)]


ResponseToolChoice = ToolMode | AllowedTools | ChosenTool


@dataclass(frozen=True)
class Callee:
    """A tool that the client runs."""

    tool: ResponseFunction | CustomTool | ToolSearch
    namespace: Namespace | None = None

    @property
    def key(self) -> tuple[str | None, str]:
        return self.namespace.name if self.namespace else None, self.tool.name


class Toolbox:
    """A tool keeps its own name for the model, unless another has it too. Then its namespace's comes first."""

    def __init__(self, declared: Iterable[ResponseTool], loaded: Iterable[ResponseTool]) -> None:
        """`loaded` are those that the conversation has brought in."""
        self.hosted: list[str] = []
        first = list(self._callees(declared))
        if len({callee.key for callee in first}) < len(first):
            raise InvalidRequest("Each tool needs a name of its own.", param="tools")
        later = {callee.key: callee for callee in self._callees(loaded)}
        callees = {callee.key: callee for callee in first} | later
        if len(callees) > limits.TOOLS:
            raise limits.exceeded("tools", limits.TOOLS, "items")
        self._uses = Counter(name for _, name in callees)
        self._by_name = {self.name_of(*key): callee for key, callee in callees.items()}
        if len(self._by_name) < len(callees):
            raise InvalidRequest("A tool's name is another's with its namespace before it.", param="tools")
        searchable = any(isinstance(callee.tool, ToolSearch) for callee in callees.values())
        self._deferred = {
            name
            for name, callee in self._by_name.items()
            if searchable and getattr(callee.tool, "defer_loading", False) and callee.key not in later
        }

    def callee(self, name: str) -> Callee:
        return self._by_name.get(name) or Callee(ResponseFunction(type="function", name=name, parameters=None))

    def name_of(self, namespace: str | None, name: str) -> str:
        return f"{namespace.rstrip('_')}__{name}" if namespace and self._uses[name] > 1 else name

    def offered(self, choice: ToolChoice) -> Iterator[Tool]:
        hidden, described = self._deferred - {choice.name, *choice.allowed}, set()
        for name, callee in self._by_name.items():
            if name not in hidden:
                tool = callee.tool.to_tool()
                tool.name = name
                if space := callee.namespace:
                    about = f": {space.description}" if space.description and space.name not in described else ""
                    described.add(space.name)
                    tool.description = f"[{space.name}{about}] {tool.description}".rstrip()
                yield tool

    def names_in(self, tools: Iterable[ResponseTool]) -> list[str]:
        return [self.name_of(*callee.key) for callee in self._callees(tools)]

    def choice(self, given: ResponseToolChoice) -> ToolChoice:
        if isinstance(given, str):
            if given == "required" and self.hosted and not self._by_name:
                raise _hosted(self.hosted[0])
            return ToolChoice(mode=TOOL_MODES[given])
        if isinstance(given, ChosenTool) and given.type == "allowed_tools":
            raise InvalidRequest("`tool_choice` needs `tools`, and a `mode` of auto or required.", param="tool_choice")
        chosen = given.tools if isinstance(given, AllowedTools) else [given]
        names = list({name: None for each in chosen for name in self._named_by(each)})
        required = isinstance(given, ChosenTool) or given.mode == "required"
        if required and not names:
            raise _hosted(chosen[0].type if chosen else "nothing")
        if isinstance(given, ChosenTool) and len(names) == 1:
            return ToolChoice(mode=ToolChoice.NAMED, name=names[0])
        return ToolChoice(mode=TOOL_MODES["required" if required else "auto" if names else "none"], allowed=names)

    def _named_by(self, chosen: ChosenTool) -> list[str]:
        keys = {name: callee.key for name, callee in self._by_name.items()}
        if chosen.type == "namespace":
            names = [name for name, key in keys.items() if key[0] == chosen.name]
        elif chosen.type in ("function", "custom"):
            names = [name for name, key in keys.items() if key == (chosen.namespace, chosen.name)]
            if not (names or chosen.namespace):
                names = [name for name, key in keys.items() if chosen.name in (key[1], name)]
        else:
            return [SEARCH] if chosen.type == SEARCH and SEARCH in keys else []
        if not names:
            raise InvalidRequest(
                f"`tool_choice` names {chosen.name!r:.80}, which is not in tools.", param="tool_choice"
            )
        return names

    def _callees(self, tools: Iterable[ResponseTool]) -> Iterator[Callee]:
        for tool in tools:
            if isinstance(tool, HostedTool):
                self.hosted.append(tool.type)
            elif isinstance(tool, Namespace):
                yield from (Callee(inner, tool) for inner in tool.tools)
            else:
                yield Callee(tool)


def _hosted(kind: str) -> InvalidRequest:
    message = f"`tool_choice` demands {kind!r:.80}, and this server has no hosted tools. Offer it as a function."
    return InvalidRequest(message, param="tool_choice")
