"""What a chat template takes and shows. Its source does not tell, so it is tried on small conversations."""

from collections.abc import Mapping
from typing import Any

from cleave.errors import InvalidRequest
from cleave.preprocessor.conversation import Parts, Turn, text_of, text_part
from cleave.preprocessor.listings import Listed
from cleave.preprocessor.template import ChatTemplate

_SIGN, _SPOKEN = "zqprobe", "zqspoken"
_CALL_ID = "call00001"  # some templates insist on nine characters
_KEYWORDS = ("description", "type", "properties", "required", "nullable")


def probe_tool(name: str = "a", parameter: str = "a", described: str = "a") -> Listed:
    named = {parameter: {"type": "string", "description": described}}
    schema = {"type": "object", "properties": named, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": "a", "parameters": schema}}


class Habits:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._no_tools: list[Listed] | None = None
        self._no_text: str | None = ""  # the content of a turn that only makes calls
        self._takes_text = True
        self.roles_with_parts: set[str] = set()
        question = _said("user", "a")
        if not self._shown([question]) and self._shown([question], [probe_tool()]):
            self._no_tools = []  # Hermes 3's loops over them without asking whether there are any
        self._takes_text = self._shows([_said("user", _SIGN)]) or not self._shows_parts([_said("user")])

        self.shows_system = self._shows([_said("system", _SIGN), question])
        self.shows_tools = self._shows([question], [probe_tool(_SIGN)])
        shown = {name for name in ("a", *_KEYWORDS) if self._shows([question], [probe_tool("a", name, _SIGN)])}
        self.hidden_parameters = set(_KEYWORDS) - shown if "a" in shown else set()
        self.takes_objects = self._shows([question, *_exchange({"a": _SIGN}, "a")])
        self.shows_calls = self.takes_objects or self._shows([question, *_exchange(f'"{_SIGN}"', "a")])
        loop = [question, *_exchange({} if self.takes_objects else "{}", _SIGN)]
        self.shows_results = self._shows(loop)
        self.silent_after_results = self._shown(loop) == self._shown(loop, add_generation_prompt=False)
        spoken = self._shown([question, loop[1] | _said("assistant", _SPOKEN), loop[2]])
        self.text_follows_results = _SPOKEN in spoken.partition(_SIGN)[2]  # the text that stands beside calls

        plain, self._no_text = self._shown(loop), None
        if not 0 < len(self._shown(loop)) < len(plain):  # R1's writes a further, empty turn for an empty text
            self._no_text = ""
        chats = {
            "system": [_said("system"), question],
            "user": [_said("user")],
            "assistant": [question, _said("assistant"), question],
            "tool": [*loop[:-1], loop[-1] | _said("tool")],
        }
        self.roles_with_parts = {role for role, turns in chats.items() if self._shows_parts(turns)}

    def render(self, turns: list[Turn], tools: list[Listed], variables: Mapping[str, Any]) -> str:
        messages = [turn | {"content": self._content(turn)} for turn in turns]
        return self._template.render({**variables, "messages": messages, "tools": tools or self._no_tools})

    def _content(self, turn: Turn) -> str | Parts | None:
        parts: Parts = turn["content"]
        takes_parts = turn["role"] in self.roles_with_parts and "tool_calls" not in turn
        if any(part["type"] != "text" for part in parts) or (len(parts) > 1 and takes_parts):
            return parts
        text = text_of(turn)
        if not self._takes_text:
            return [text_part(text)]
        return text or (self._no_text if "tool_calls" in turn else "")

    def _shows_parts(self, turns: list[Turn]) -> bool:
        """When the turn without content gets two."""
        parts = [text_part(f"{_SIGN}1"), text_part(f"{_SIGN}2")]
        messages = [turn | {"content": self._content(turn) if turn["content"] else parts} for turn in turns]
        try:
            text = self._template.render({"messages": messages, "tools": self._no_tools})
        except InvalidRequest:
            return False
        return all(part["text"] in text for part in parts) and "'text'" not in text and '"text"' not in text

    def _shows(self, turns: list[Turn], tools: list[Listed] | None = None) -> bool:
        return _SIGN in self._shown(turns, tools)

    def _shown(self, turns: list[Turn], tools: list[Listed] | None = None, add_generation_prompt: bool = True) -> str:
        try:
            return self.render(turns, tools or [], {"add_generation_prompt": add_generation_prompt})
        except InvalidRequest:
            return ""


def _said(role: str, *texts: str) -> Turn:
    return {"role": role, "content": list(map(text_part, texts))}


def _exchange(arguments: Any, result: str) -> list[Turn]:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "a", "arguments": arguments}}
    return [
        _said("assistant", "") | {"tool_calls": [call]},
        _said("tool", result) | {"name": "a", "tool_call_id": _CALL_ID},
    ]
