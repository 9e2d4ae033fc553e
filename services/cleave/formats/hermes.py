"""Hermes, Qwen 2.5 and 3, SmolLM3, Granite 4 and ERNIE. It is also what Cleave asks of a model with no known form.

<tool_call>
{"name": NAME, "arguments": OBJECT}
</tool_call>
"""

from collections.abc import Sequence

from cleave.formats.base import CallFormat, PastCall
from cleave.formats.json_calls import call_rule, read_call, write_call
from cleave.formats.reader import AnswerReader, Reading
from cleave.formats.rules import NEWLINE, LarkRules, Signature

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(CallFormat):
    name = "hermes"
    aliases = ("hermes", "qwen", "smollm3", "granite4", "ernie", "ernie45", "ernie-x1", "ernie-45-vl-thinking")
    signs = openers = (OPEN,)
    markers = (CLOSE,)

    def write(self, calls: Sequence[PastCall]) -> str:
        return "\n".join(f"{OPEN}\n{write_call(call)}\n{CLOSE}" for call in calls)

    def read(self, reader: AnswerReader, opener: str) -> Reading[None]:
        if (yield from read_call(reader)):
            yield from reader.skip(CLOSE, also="}")

    def rule(self, rules: LarkRules, opener: str, functions: Sequence[Signature], parallel: bool) -> str:
        return f"{NEWLINE} {call_rule(rules, functions)} {NEWLINE} {rules.marker(CLOSE)}"
