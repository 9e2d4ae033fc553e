"""Qwen's XML, as in Qwen3-Coder and Qwen3.5. The models sometimes leave out the first line.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

from collections.abc import Sequence

from cleave.formats.base import PastCall
from cleave.formats.hermes import CLOSE, OPEN
from cleave.formats.reader import AnswerReader, Reading
from cleave.formats.rules import NEWLINE, LarkRules, Signature, literal
from cleave.formats.tagged import TaggedCalls

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"


class QwenXml(TaggedCalls):
    name = "qwen-xml"
    aliases = ("qwen3-coder", "qwen3-xml")
    signs = (OPEN, FUNCTION, PARAMETER)
    openers = (OPEN, FUNCTION)
    markers = (CLOSE, FUNCTION_END, PARAMETER, PARAMETER_END)
    key_open, value_close, arguments_close, padding = PARAMETER, PARAMETER_END, (FUNCTION_END, CLOSE), "\n"

    def write(self, calls: Sequence[PastCall]) -> str:
        lines = []
        for call in calls:
            lines += [OPEN, f"{FUNCTION}{call.name}>"]
            for key, value in call.arguments.items():
                lines += [f"{PARAMETER}{key}>", self.write_value(value), PARAMETER_END]
            lines += [FUNCTION_END, CLOSE]
        return "\n".join(lines)

    def read(self, reader: AnswerReader, opener: str) -> Reading[None]:
        if opener == OPEN:
            yield from reader.space()
            if not (yield from reader.take(FUNCTION)):
                return
        while (name := (yield from reader.before(">", "<", "\n"))) in reader.names and (yield from reader.take(">")):
            yield from self.read_arguments(reader, name)
            yield from reader.skip(FUNCTION_END)
            if (yield from reader.skip(CLOSE)) or not (yield from reader.take(FUNCTION)):
                return

    def read_key(self, reader: AnswerReader) -> Reading[str]:
        key = yield from reader.before(">")
        yield from reader.take(">\n", ">")
        return key

    def rule(self, rules: LarkRules, opener: str, functions: Sequence[Signature], parallel: bool) -> str:
        calls = (literal(f"{each.name}>\n") + f" {self.arguments_rule(rules, each)}" for each in functions)
        call = rules.rule(f"({' | '.join(calls)}) {rules.marker(FUNCTION_END)} {NEWLINE} {rules.marker(CLOSE)}")
        return f"{NEWLINE} {rules.marker(FUNCTION)} {call}" if opener == OPEN else call

    def key_rule(self, rules: LarkRules, key: str) -> str:
        return f"{rules.marker(PARAMETER)} " + rules.terminal(key + r' ">\n"')
