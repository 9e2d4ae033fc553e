"""The three things that a chat format is made of: its calls, the frame around its answer, and its reasoning."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cleave.formats.reader import AnswerReader, Reading
from cleave.formats.rules import ANY_TEXT, GAP, LarkRules, Signature


class PastCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Frame:
    """What stands around an answer's text and between its calls. In this one, nothing does."""

    markers: tuple[str, ...] = ()
    opening = ""  # the markers after which the answer's text comes

    def read(self, reader: AnswerReader, calls: "CallFormat | None") -> Reading[None]:
        if calls:
            yield from calls.read_bare(reader)
        while opener := (yield from reader.until(*(calls.openers if calls else ()), into=reader.text)):
            assert calls
            yield from calls.read_opened(reader, opener)

    def answer_rule(self, rules: LarkRules, answer: str, *, spaced: bool) -> str:
        """With an answer in some output format. Newlines may come first if `spaced`: the parser then drops them."""
        return f"{GAP} {answer}" if spaced else answer

    def prose_rule(self, rules: LarkRules, prose: str) -> str:
        return prose


class CallFormat(ABC):
    """How a family writes tool calls."""

    name: str  # as a job gives it
    aliases: tuple[str, ...]  # for --tool-call-parser
    signs: tuple[str, ...]  # a chat template of this format holds them all
    openers: tuple[str, ...]  # what calls begin with; the first is the usual one
    markers: tuple[str, ...]  # all the others
    frame: Frame | None = None  # where its calls come only in that one
    repeats = True  # each call has an opener of its own
    follows_text = True  # a turn may have text before its calls
    own_lines = True  # where a template begins calls on a new line, text before them ends with one too
    goes_on = False  # after results, the model carries on the turn that made the calls
    typed = False  # its values are bare text, so its parser needs the tools' types

    @abstractmethod
    def write(self, calls: Sequence[PastCall]) -> str:
        """As the model does."""

    @abstractmethod
    def read(self, reader: AnswerReader, opener: str) -> Reading[None]:
        """What follows an opener. All that it reads is text, unless it reports a call."""

    @abstractmethod
    def rule(self, rules: LarkRules, opener: str, functions: Sequence[Signature], parallel: bool) -> str:
        """What may follow an opener."""

    def new_id(self, digest: str, name: str, number: int) -> str:
        """For the conversation's call of that number. `digest` has 32 hexadecimal digits."""
        return f"call_{digest[:24]}"

    def read_bare(self, reader: AnswerReader) -> Reading[None]:
        """Calls that begin the answer without an opener."""
        yield from ()

    def read_opened(self, reader: AnswerReader, opener: str) -> Reading[None]:
        reader.doubt()
        yield from reader.take(opener)
        yield from self.read(reader, opener)
        reader.give_up()

    def calls_rule(self, rules: LarkRules, functions: Sequence[Signature], parallel: bool) -> str:
        """A reply of calls alone."""
        calls = f"{GAP} {rules.marker(self.openers[0])} {self.rule(rules, self.openers[0], functions, parallel)}"
        return f"({calls}){'+' if parallel and self.repeats else ''} {GAP}"

    def prose_rule(self, rules: LarkRules, functions: Sequence[Signature], parallel: bool, text: str = ANY_TEXT) -> str:
        """Any text, but what follows an opener is a call: strict tools hold when the model may choose."""
        text = rules.terminal(text)
        called = " | ".join(
            f"{rules.lead(text, opener)} {self.rule(rules, opener, functions, parallel)}" for opener in self.openers
        )
        return f"({called})* {text}" if parallel and self.repeats else f"(({called}) {GAP} | {text})"


@dataclass(frozen=True)
class ReasoningFormat:
    """How a family marks its reasoning. The first three fields are as in a `CallFormat`."""

    name: str
    aliases: tuple[str, ...]
    signs: tuple[str, ...]
    opening: str = "<think>"
    closing: str = "</think>"
    # The beginning of each marker that leaves no doubt.
    opening_head: str = "<think"
    closing_head: str = "</think"
    frame: Frame = Frame()  # noqa: RUF009
    newline: bool = False  # the model writes one before the opening marker, and before the answer
    channel: bool = False  # the markers are the reply's structure, which the model writes with thinking off too
    turn_start: str = ""  # markers before the last of these are an earlier message's


THINK = ReasoningFormat(
    "think",
    ("think", "qwen3", "deepseek-r1", "deepseek-v3", "smollm3", "kimi-k2", "ernie-45-vl", "ernie-45-vl-thinking"),
    ("think>",),
)
