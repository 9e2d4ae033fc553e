"""Ways to show a chat's tools to the model: through its template, or in a note of Cleave's own."""

from collections.abc import Collection
from typing import Any

from cleave.formats.base import CallFormat, PastCall
from cleave.formats.choice import HERMES
from cleave.formats.json_calls import dumps
from cleave.formats.outline import properties

Listed = dict[str, Any]  # a tool in OpenAI's shape

_HERMES_FORM = """To call one, write its name and arguments as JSON in this form:
<tool_call>
{"name": <tool name>, "arguments": <object of arguments>}
</tool_call>"""


def tools_note(tools: list[Listed], form: CallFormat) -> str:
    example = form.write([PastCall("TOOL_NAME", {"PARAMETER": "VALUE"})])
    how = _HERMES_FORM if form is HERMES else f"To call one, write its name and arguments in this form:\n{example}"
    return "\n".join(["You can call these tools:", "<tools>", *map(dumps, tools), "</tools>", "", how])


def with_hidden_described(tool: Listed, hidden: Collection[str]) -> Listed:
    """Gemma's template passes over a parameter that is named like a keyword, so the description takes it."""
    function = tool["function"]
    found = {name: value for name, value in properties(function.get("parameters", {})).items() if name in hidden}
    if not found:
        return tool
    description = f"{function.get('description', '')}\nFurther parameters: {dumps(found)}".lstrip()
    return tool | {"function": function | {"description": description}}


def filled_in(tool: Listed) -> Listed:
    """With all that templates take for granted, though a request may leave it out."""
    function = tool["function"]
    parameters = function.get("parameters", {})
    named = {name: _filled_parameter(schema) for name, schema in properties(parameters).items()}
    parameters = {"type": "object"} | parameters | {"properties": named}
    return tool | {"function": function | {"description": function.get("description", ""), "parameters": parameters}}


def _filled_parameter(schema: Any) -> dict[str, Any]:
    filled = dict(schema) if isinstance(schema, dict) else {}
    if not isinstance(filled.get("description"), str):
        filled["description"] = ""
    kinds = filled["type"] if isinstance(filled.get("type"), list) else [filled.get("type")]
    if "null" in kinds:  # Hermes 3's template recurses without end on this one
        del filled["type"]
        filled.setdefault("anyOf", [{"type": kind} for kind in kinds])
    if filled.keys() & {"enum", "oneOf"} and not isinstance(filled.get("default", ""), str):
        filled["default"] = dumps(filled["default"])
    return filled
