"""GLM 4.5 and later. Up to 4.6, a newline follows the name and each closing tag, and comes before <think>.

<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>
"""

from collections.abc import Sequence

from cleave.formats.base import PastCall, ReasoningFormat
from cleave.formats.hermes import CLOSE, OPEN
from cleave.formats.reader import WHITESPACE, AnswerReader, Reading
from cleave.formats.rules import NEWLINE, LarkRules, Signature, literal
from cleave.formats.tagged import TaggedCalls

KEY, KEY_END, VALUE, VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class Glm(TaggedCalls):
    name = "glm"
    aliases = ("glm45", "glm47")
    signs = (OPEN, KEY)
    openers = (OPEN,)
    markers = (CLOSE, KEY, KEY_END, VALUE, VALUE_END)
    key_open, value_close, arguments_close = KEY, VALUE_END, (CLOSE,)

    def write(self, calls: Sequence[PastCall]) -> str:
        lines = []
        for call in calls:
            lines.append(OPEN + call.name)
            for key, value in call.arguments.items():
                lines += [KEY + key + KEY_END, VALUE + self.write_value(value) + VALUE_END]
            lines.append(CLOSE)
        return "\n".join(lines)

    def read(self, reader: AnswerReader, opener: str) -> Reading[None]:
        yield from reader.space()
        name = (yield from reader.before("<", "\n")).rstrip(WHITESPACE)
        yield from reader.space()
        if name in reader.names and (yield from reader.peek(KEY, CLOSE)):
            yield from self.read_arguments(reader, name)
            yield from reader.skip(CLOSE)

    def read_key(self, reader: AnswerReader) -> Reading[str]:
        key = yield from reader.before(KEY_END, VALUE)
        yield from reader.take(KEY_END)
        yield from reader.space()
        yield from reader.take(VALUE)
        return key

    def rule(self, rules: LarkRules, opener: str, functions: Sequence[Signature], parallel: bool) -> str:
        calls = (f"{literal(each.name)} {NEWLINE} {self.arguments_rule(rules, each)}" for each in functions)
        return rules.rule(f"({' | '.join(calls)}) {rules.marker(CLOSE)}")

    def key_rule(self, rules: LarkRules, key: str) -> str:
        return f"{rules.marker(KEY)} {rules.ending(key, KEY_END)} {NEWLINE} {rules.marker(VALUE)}"


REASONING = ReasoningFormat("glm", ("glm45", "glm47"), ("think>", KEY), newline=True)
