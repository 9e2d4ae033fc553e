"""Checks a chat's messages and turns them into the plain data that chat templates read."""

from dataclasses import dataclass
from typing import Any

from cleave.errors import InvalidRequest
from cleave.preprocessor.documents import read_json, read_object
from cleave.preprocessor.reasoning import thinking_variables
from cleave.preprocessor.template import ChatTemplate
from cleave.preprocessor.tools import Tools
from cleave.v1.inference_pb2 import Chat, Content, Message, Reasoning, ToolCall

Turn = dict[str, Any]  # a message in OpenAI's shape, whose content is a list of parts
Parts = list[dict[str, str]]

REASONING_KEYS = ("reasoning_content", "thoughts", "thinking")  # the last two are ERNIE's and Harmony's
_ROLES = ("system", "user", "assistant", "tool")
_OTHER_NAMES = {"developer": "system", "function": "tool"}
_PART_TYPES = {"image_url": "image", "video_url": "video"}


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    tools: list[dict[str, Any]]
    may_call: bool
    continued: bool  # the reply carries on the last turn
    variables: dict[str, Any]


def read_conversation(chat: Chat, tools: Tools, reasoning: Reasoning, template: ChatTemplate) -> Conversation:
    if not chat.messages:
        raise InvalidRequest("messages cannot be empty.", param="messages")
    variables = read_object(chat.chat_template_kwargs, "chat_template_kwargs")
    if taken := variables.keys() & {*template.reserved, "continue_final_message"}:
        raise InvalidRequest(f"chat_template_kwargs cannot set {min(taken)}.", param="chat_template_kwargs")
    variables |= thinking_variables(reasoning)
    if "enable_thinking" in variables and "enable_thinking" not in template.variables:
        variables.setdefault("thinking", variables["enable_thinking"])  # Granite's and DeepSeek's name for it
    if chat.HasField("add_generation_prompt"):
        variables["add_generation_prompt"] = chat.add_generation_prompt
    # FastDeploy's clients send this one among the template's variables.
    opens_turn = variables.setdefault("add_generation_prompt", not chat.continue_final_message)
    if opens_turn and chat.continue_final_message:
        raise InvalidRequest(
            "continue_final_message and add_generation_prompt cannot both be true.", param="continue_final_message"
        )
    turns = [_turn(message, f"messages[{index}]", template) for index, message in enumerate(chat.messages)]
    return Conversation(turns, tools.listed, bool(tools.callable), chat.continue_final_message, variables)


def media_parts(chat: Chat) -> list[Content]:
    return [part for message in chat.messages for part in message.content if part.WhichOneof("kind") in _PART_TYPES]


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def text_of(turn: Turn) -> str:
    return "\n".join(part["text"] for part in turn["content"] if "text" in part)


def joined(*contents: Parts, gap: str = "\n\n") -> Parts:
    """Where one content's text meets the next one's, they become one part."""
    runs: list[list[str] | dict[str, str]] = []
    for content in contents:
        for at, part in enumerate(content):
            if "text" in part and not at and runs and isinstance(runs[-1], list):
                runs[-1].append(part["text"])
            else:
                runs.append([part["text"]] if "text" in part else part)
    return [text_part(gap.join(filter(None, run))) if isinstance(run, list) else run for run in runs]


def _turn(message: Message, param: str, template: ChatTemplate) -> Turn:
    parts = [_part(part, template) for part in message.content]
    turn: Turn = {"role": _role(message.role, param, template), "content": parts}
    if message.name:
        turn["name"] = message.name
    if message.reasoning_content:
        turn |= dict.fromkeys(REASONING_KEYS, message.reasoning_content)
    if message.tool_calls:
        turn["tool_calls"] = [_call(call) for call in message.tool_calls]
    if message.tool_call_id:
        turn["tool_call_id"] = message.tool_call_id
    return turn


def _role(role: str, param: str, template: ChatTemplate) -> str:
    """Templates drop the turns of roles that they do not know without a word, so those are refused here."""
    if role in _ROLES or (role != "function" and role.isidentifier() and _compares_role(template, role)):
        return role
    if role in _OTHER_NAMES:
        return _OTHER_NAMES[role]
    raise InvalidRequest(
        f"{param}.role must be system, developer, user, assistant or tool, not {role!r:.40}.", param=f"{param}.role"
    )


def _compares_role(template: ChatTemplate, role: str) -> bool:
    return role not in ("role", "content") and template.mentions(role)


def _part(part: Content, template: ChatTemplate) -> dict[str, str]:
    kind = part.WhichOneof("kind") or "text"
    if kind == "text":
        return text_part(part.text)
    knows_only_openais_name = template.mentions(kind) and not template.mentions(_PART_TYPES[kind])
    return {"type": kind if knows_only_openais_name else _PART_TYPES[kind]}


def _call(call: ToolCall) -> dict[str, Any]:
    arguments = _parsed(call.arguments.strip() or "{}")
    if isinstance(arguments, str) and isinstance(inner := _parsed(arguments), dict):  # it was encoded twice
        arguments = inner
    function = {"name": call.name, "arguments": {} if arguments is None else arguments}
    return {"id": call.id, "type": "function", "function": function}


def _parsed(arguments: str) -> Any:
    try:
        return read_json(arguments, "arguments")
    except InvalidRequest:  # what the model once wrote, perhaps cut short: the conversation can still go on
        return arguments
