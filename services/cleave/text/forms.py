"""The markers that models put around reasoning, answers and tool calls, and which form a model uses.

    think       <think>\\nREASONING\\n</think>\\n\\nANSWER
    ernie-x1    REASONING\\n</think>\\n<response>\\nANSWER\\n</response>\\n
    a call      <tool_call>\\n{"name": NAME, "arguments": OBJECT}\\n</tool_call>

Hermes, Qwen, SmolLM3 and ERNIE all write a call in that one way. Under ernie-x1, calls stand outside <response>.
"""

from typing import TYPE_CHECKING

from cleave.settings import Settings

if TYPE_CHECKING:
    from cleave.checkpoint.source import Checkpoint
    from cleave.text.tokenizer import Tokenizer

THINK = "think"
ERNIE_X1 = "ernie-x1"
HERMES = "hermes"

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
RESPONSE_OPEN, RESPONSE_CLOSE = "<response>", "</response>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
NAME_KEY, ARGUMENTS_KEY = "name", "arguments"


def reasoning_parser(settings: Settings, checkpoint: "Checkpoint", tokenizer: "Tokenizer", template: str) -> str:
    """THINK, ERNIE_X1, or "" for a model that marks no reasoning."""
    match settings.reasoning_parser:
        case "none":
            return ""
        case "ernie-x1":
            return ERNIE_X1
        case "auto":
            if not checkpoint.config.generates or not _writes(tokenizer, template, THINK_OPEN, THINK_CLOSE):
                return ""
            return ERNIE_X1 if RESPONSE_OPEN in template else THINK
        case _:
            return THINK


def tool_parser(settings: Settings, checkpoint: "Checkpoint", tokenizer: "Tokenizer", template: str) -> str:
    """The name of the model's tool form, or "" for a model that has none that Cleave reads."""
    match settings.tool_call_parser:
        case "none":
            return ""
        case "qwen":
            return HERMES
        case "auto":
            # Qwen3-Coder and GLM put XML, not JSON, between the same markers.
            if CALL_OPEN not in template or "<function=" in template or "<arg_key>" in template:
                return ""
            family = checkpoint.config.model_type
            if family.startswith("ernie"):
                return ERNIE_X1 if reasoning_parser(settings, checkpoint, tokenizer, template) == ERNIE_X1 else "ernie"
            return "smollm3" if family == "smollm3" else HERMES
        case name:
            return name


def _writes(tokenizer: "Tokenizer", template: str, *markers: str) -> bool:
    """A vocabulary is shared by a whole family, so it is asked only where there is no template."""
    if template:
        return any(marker in template for marker in markers)
    return all(tokenizer.token_id(marker) is not None for marker in markers)
