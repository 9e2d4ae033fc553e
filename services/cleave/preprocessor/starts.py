"""Where a prompt leaves its reply: before the reasoning, inside it, or some way into the answer."""

import re
from dataclasses import dataclass, replace
from itertools import product

from llguidance import LLMatcher

from cleave.formats.base import ReasoningFormat
from cleave.preprocessor.chat import RenderedChat
from cleave.preprocessor.respelling import respelled
from cleave.text.tokenizer import Tokenizer
from cleave.v1.job_pb2 import JobReasoning

_OBJECT = re.compile(r'\{\s*"')


@dataclass(frozen=True)
class ReplyStart:
    state: "JobReasoning.State.ValueType" = JobReasoning.UNOPENED
    frame: str = ""  # the markers before the answer's text, where the prompt has them
    answer: str = ""  # as far as the request began it

    @property
    def text(self) -> str:
        return self.frame + self.answer


def chat_start(chat: RenderedChat, form: ReasoningFormat | None) -> ReplyStart:
    turn, begun = chat.last_turn()
    # A template may trim the message, and may write its reasoning anew.
    texts = (begun, begun.rpartition(form.closing)[2] if form else "")
    shown = (each for text in texts for each in (text, text.rstrip(), text.lstrip(), text.strip()))
    begun = next(filter(turn.endswith, shown), "")
    if form is None:
        return ReplyStart(answer=chat.unmasked(begun))
    start = _by_last_marker(turn.removesuffix(begun), form)
    if start.state == JobReasoning.OPEN or begun.lstrip().startswith(form.opening):
        _, closed, answer = begun.partition(form.closing)
        return ReplyStart(JobReasoning.CLOSED if closed else JobReasoning.OPEN, "", chat.unmasked(answer))
    if begun.strip() or (chat.thinking_off and not form.channel):
        return ReplyStart(JobReasoning.CLOSED, start.frame, chat.unmasked(begun))
    return start


def text_start(text: str, form: ReasoningFormat, tokenizer: Tokenizer) -> ReplyStart:
    """A text may hold earlier turns, so reasoning that closed lines or special tokens ago may open again."""
    start = _by_last_marker(text, form)
    rest = text.rpartition(form.closing)[2].strip()
    rest = rest.removeprefix(form.frame.opening).lstrip()
    if start.state == JobReasoning.CLOSED and ("\n" in rest or any(tokenizer.find_control(rest))):
        return ReplyStart()
    return start


def _by_last_marker(text: str, form: ReasoningFormat) -> ReplyStart:
    if form.turn_start:
        text = text.rpartition(form.turn_start)[2]
    _, closed, rest = text.rpartition(form.closing)
    if form.opening in rest:
        return ReplyStart(JobReasoning.OPEN)
    if (frame := form.frame.opening) and (rest.rstrip().endswith(frame) or rest.lstrip().startswith(frame)):
        return ReplyStart(JobReasoning.CLOSED, frame + "\n" * (f"{frame}\n" in rest))
    return ReplyStart(JobReasoning.CLOSED if closed else JobReasoning.UNOPENED)


def carry_on(
    start: ReplyStart, matcher: LLMatcher, tokenizer: Tokenizer, *, in_json: bool
) -> tuple[ReplyStart, list[int]] | None:
    """The part of the start that the grammar carries on from, and its tokens. Words before that only lead up to it.

    None for JSON that has left the grammar.
    """

    def taken(answer: str) -> list[int] | None:
        for text, literal in product(dict.fromkeys([answer, respelled(answer) if in_json else answer]), (False, True)):
            token_ids = tokenizer.encode_continuation(start.frame)
            token_ids += tokenizer.encode_continuation(text, literal=literal)
            if matcher.validate_tokens(token_ids) == len(token_ids):
                return token_ids
        return None

    stripped = start.answer.lstrip()
    for answer in (start.answer, stripped):
        if (token_ids := taken(answer)) is not None:
            return replace(start, answer=answer), token_ids
    if stripped.startswith(("{", "[")) and taken(stripped[0]):
        return None
    for begun in (stripped[at:] for at in sorted(map(stripped.find, "{[")) if at > 0):
        if token_ids := taken(begun):
            ahead = matcher.deep_copy()
            if ahead.consume_tokens(token_ids) and not ahead.is_accepting():
                return replace(start, answer=begun), token_ids
        elif in_json and _OBJECT.match(begun) and begun.count("{") > begun.count("}") and taken("{"):
            return None
    return replace(start, answer=""), taken("") or []
