"""Finds out what one chat template can show, and gives it a conversation in a shape that loses nothing."""

import json
from collections.abc import Sequence
from typing import Any

from cleave.errors import InvalidRequest
from cleave.preprocessor.conversation import Conversation, Turn, text_part
from cleave.preprocessor.template import ChatTemplate
from cleave.text.forms import ARGUMENTS_KEY, CALL_CLOSE, CALL_OPEN, NAME_KEY

_SIGN = "zqprobe"
_CALL_ID = "call00001"  # some templates insist on nine characters

_TOOLS_NOTE = f"""You can call these tools:
<tools>
%s
</tools>

To call one, write its name and arguments as JSON in this form:
{CALL_OPEN}
{{"{NAME_KEY}": <tool name>, "{ARGUMENTS_KEY}": <object of arguments>}}
{CALL_CLOSE}"""


class Dialect:
    """A template's source does not tell what it shows, so it is tried on small conversations."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._takes_parts = self._shows([{"role": "user", "content": [text_part(_SIGN)]}], without="'type'")
        self._takes_text = not self._takes_parts or self._shows([{"role": "user", "content": _SIGN}])
        question = self._said("user", "a")
        schema = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
        tool = {"type": "function", "function": {"name": _SIGN, "description": "a", "parameters": schema}}
        self._shows_tools = self._shows([question], tools=[tool])
        self._takes_objects = self._shows([question, *self._exchange({"a": _SIGN}, "a")])
        self._shows_calls = self._takes_objects or self._shows([question, *self._exchange(f'"{_SIGN}"', "a")])
        self._shows_results = self._shows([question, *self._exchange({} if self._takes_objects else "{}", _SIGN)])

    def render(self, conversation: Conversation, endings: Sequence[str] = ()) -> str:
        """`endings` are added to the text of the turns, one each."""
        turns = [self._with_tool_use(turn) for turn in conversation.turns]
        for index, ending in enumerate(endings):
            turns[index] = _appended(turns[index], ending)
        if conversation.may_call and not self._shows_tools:
            note = _TOOLS_NOTE % "\n".join(map(_json, conversation.tools))
            if turns[0]["role"] == "system" and not (conversation.continued and len(turns) == 1):
                turns[0] = _appended(turns[0], f"\n\n{note}")
            else:
                turns.insert(0, {"role": "system", "content": [text_part(note)]})
        messages = [{**turn, "content": self._content(turn["content"])} for turn in turns]
        return self.template.render(
            {**conversation.variables, "messages": messages, "tools": conversation.tools or None}
        )

    def _with_tool_use(self, turn: Turn) -> Turn:
        """Calls and results that the template would drop become text, or the model could not follow a tool loop."""
        if turn["role"] == "tool" and not self._shows_results:
            parts = _extended(turn["content"], before="<tool_response>\n", after="\n</tool_response>")
            return {"role": "user", "content": parts}
        calls = turn.get("tool_calls")
        if not calls or self._takes_objects:
            return turn
        if self._shows_calls:
            return {**turn, "tool_calls": [_with_text_arguments(call) for call in calls]}
        written = [
            f"{CALL_OPEN}\n{_json({NAME_KEY: function['name'], ARGUMENTS_KEY: function['arguments']})}\n{CALL_CLOSE}"
            for function in (call["function"] for call in calls)
        ]
        gap = "\n" if any(part.get("text") for part in turn["content"]) else ""
        return _appended({key: value for key, value in turn.items() if key != "tool_calls"}, gap + "\n".join(written))

    def _content(self, parts: list[dict[str, str]]) -> str | list[dict[str, str]]:
        if any(part["type"] != "text" for part in parts):
            return parts
        if not self._takes_text or (self._takes_parts and len(parts) > 1):
            return parts or [text_part("")]
        return "\n".join(part["text"] for part in parts)

    def _said(self, role: str, text: str) -> Turn:
        return {"role": role, "content": self._content([text_part(text)])}

    def _exchange(self, arguments: Any, result: str) -> list[Turn]:
        call = {"id": _CALL_ID, "type": "function", "function": {"name": "a", "arguments": arguments}}
        return [
            {**self._said("assistant", ""), "tool_calls": [call]},
            {**self._said("tool", result), "name": "a", "tool_call_id": _CALL_ID},
        ]

    def _shows(self, messages: list[Turn], tools: list[dict[str, Any]] | None = None, without: str = "\0") -> bool:
        try:
            text = self.template.render({"messages": messages, "tools": tools, "add_generation_prompt": True})
        except InvalidRequest:
            return False
        return _SIGN in text and without not in text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else _json(arguments)
    return {**call, "function": {**call["function"], "arguments": text}}


def _appended(turn: Turn, text: str) -> Turn:
    return {**turn, "content": _extended(turn["content"], after=text)}


def _extended(parts: list[dict[str, str]], *, before: str = "", after: str = "") -> list[dict[str, str]]:
    parts = list(parts)
    if before:
        parts.insert(0, text_part(before + (parts.pop(0)["text"] if parts and "text" in parts[0] else "")))
    if after:
        parts.append(text_part((parts.pop()["text"] if parts and "text" in parts[-1] else "") + after))
    return parts
