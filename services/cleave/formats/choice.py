"""All the chat formats, and which of them a model uses."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from cleave.formats import deepseek, ernie, gemma, glm, granite, harmony, hermes, kimi, llama, mistral, qwen
from cleave.formats.base import THINK, CallFormat, Frame, ReasoningFormat

if TYPE_CHECKING:
    from cleave.text.tokenizer import Tokenizer

HERMES = hermes.Hermes()
# Of those whose signs a template holds, the first is taken.
CALL_FORMATS: tuple[CallFormat, ...] = (
    harmony.Harmony(),
    gemma.Gemma(),
    kimi.Kimi(),
    deepseek.FencedDeepSeek(),
    deepseek.DeepSeek(),
    mistral.Mistral(),
    mistral.ListedMistral(),
    qwen.QwenXml(),
    glm.Glm(),
    granite.Granite(),
    HERMES,
    llama.Llama3(),
)
REASONING_FORMATS = (
    harmony.REASONING,
    gemma.REASONING,
    mistral.REASONING,
    granite.REASONING,
    granite.WORDED_REASONING,
    ernie.REASONING,
    glm.REASONING,
    THINK,
)
# By the names in a job.
CALLS = {"": HERMES} | {each.name: each for each in CALL_FORMATS}
REASONINGS = {"": THINK} | {each.name: each for each in REASONING_FORMATS}

F = TypeVar("F", CallFormat, ReasoningFormat)


def call_format(flag: str, template: str) -> CallFormat | None:
    """For --tool-call-parser. None for a model whose form is unknown."""
    return _chosen(CALL_FORMATS, flag, template)


def reasoning_format(flag: str, template: str, tokenizer: "Tokenizer | None" = None) -> ReasoningFormat | None:
    """For --reasoning-parser. A vocabulary is shared by a whole family, so it is asked only without a template."""
    if flag == "auto" and not template and tokenizer:
        return THINK if None not in map(tokenizer.token_id, (THINK.opening, THINK.closing)) else None
    return _chosen(REASONING_FORMATS, flag, template)


def frame_of(reasoning: ReasoningFormat | None, calls: CallFormat | None) -> Frame:
    return (calls and calls.frame) or (reasoning or THINK).frame


def _chosen(formats: Sequence[F], flag: str, template: str) -> F | None:
    named = [each for each in formats if flag in each.aliases]
    fitting = [each for each in (formats if flag == "auto" else named) if all(sign in template for sign in each.signs)]
    return next(iter(fitting + named), None)
