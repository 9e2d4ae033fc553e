"""Granite 3. Version 3.2 marks its reasoning in words, and 3.3 as ERNIE does, but only when it thinks.

<|tool_call|>[{"name": NAME, "arguments": OBJECT}, ...]
"""

from collections.abc import Sequence

from cleave.formats.base import CallFormat, Frame, PastCall, ReasoningFormat
from cleave.formats.ernie import Response
from cleave.formats.json_calls import call_rule, list_rule, no_bare_call, read_list, write_call
from cleave.formats.reader import AnswerReader, Reading
from cleave.formats.rules import ANY_TEXT, LarkRules, Signature

OPEN = "<|tool_call|>"
_THOUGHT, _RESPONSE = "Here is my thought process:", "Here is my response:"


class Granite(CallFormat):
    name = "granite"
    aliases = ("granite",)
    signs = (OPEN, "<|start_of_role|>")
    openers = (OPEN, "<tool_call>")
    markers = ()
    repeats = False

    def write(self, calls: Sequence[PastCall]) -> str:
        return f"{OPEN}[{', '.join(map(write_call, calls))}]"

    def read_bare(self, reader: AnswerReader) -> Reading[None]:
        reader.doubt()
        yield from read_list(reader, bare=True)
        reader.give_up()

    def read(self, reader: AnswerReader, opener: str) -> Reading[None]:
        yield from read_list(reader)

    def rule(self, rules: LarkRules, opener: str, functions: Sequence[Signature], parallel: bool) -> str:
        return list_rule(call_rule(rules, functions), parallel)

    def prose_rule(self, rules: LarkRules, functions: Sequence[Signature], parallel: bool, text: str = ANY_TEXT) -> str:
        return super().prose_rule(rules, functions, parallel, no_bare_call(r"\["))


class _OptionalResponse(Response):
    def read(self, reader: AnswerReader, calls: CallFormat | None) -> Reading[None]:
        reader.text((yield from reader.space()))
        yield from (Response() if reader.reasoned or reader.constrained else Frame()).read(reader, calls)

    def answer_rule(self, rules: LarkRules, answer: str, *, spaced: bool) -> str:
        return f"({super().answer_rule(rules, answer, spaced=spaced)} | {answer})"


REASONING = ReasoningFormat(
    "granite", ("granite",), ("<think>", "<response>", "<|start_of_role|>"), frame=_OptionalResponse()
)
WORDED_REASONING = ReasoningFormat(
    "granite-3.2", ("granite",), (_THOUGHT,), _THOUGHT, _RESPONSE, "Here is my thought", "Here is my response"
)
