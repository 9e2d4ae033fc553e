"""Kimi K2. A call's id names its tool, and the model expects ids of that form in the conversation.

<|tool_call_begin|>functions.NAME:NUMBER<|tool_call_argument_begin|>OBJECT<|tool_call_end|>
"""

import re

from cleave.formats.base import PastCall
from cleave.formats.json_calls import dumps, read_arguments
from cleave.formats.reader import WHITESPACE, AnswerReader, Reading
from cleave.formats.rules import LarkRules, Signature, literal
from cleave.formats.sections import SectionCalls

SECTION, SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
CALL, CALL_END, ARGUMENTS = "<|tool_call_begin|>", "<|tool_call_end|>", "<|tool_call_argument_begin|>"
_NUMBER = re.compile(r":[0-9]+\Z")


class Kimi(SectionCalls):
    name = "kimi"
    aliases = ("kimi-k2",)
    signs = (SECTION,)
    openers = (SECTION, CALL)
    markers = (SECTION_END, CALL_END, ARGUMENTS)

    def new_id(self, digest: str, name: str, number: int) -> str:
        return f"functions.{name}:{number}"

    def write_call(self, call: PastCall, index: int) -> str:
        return self.new_id("", call.name, index) + ARGUMENTS + dumps(call.arguments)

    def read_call(self, reader: AnswerReader) -> Reading[bool]:
        call_id = (yield from reader.before("<")).strip(WHITESPACE)
        name = _NUMBER.sub("", call_id).removeprefix("functions.")
        return bool((yield from reader.take(ARGUMENTS))) and (yield from read_arguments(reader, name, CALL_END))

    def call_rule(self, rules: LarkRules, function: Signature) -> str:
        call_id = f"{literal(f'functions.{function.name}:')} /[0-9]{{1,5}}/"
        return f"{call_id} {rules.marker(ARGUMENTS)} {rules.arguments(function)}"
