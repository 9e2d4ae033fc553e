"""DeepSeek. V3.1 writes the first of these in a section of calls; V3 and R1 write the second.

<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>OBJECT<｜tool▁call▁end｜>
<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\\n```json\\nOBJECT\\n```<｜tool▁call▁end｜>
"""

from cleave.formats.base import PastCall
from cleave.formats.json_calls import dumps, read_arguments
from cleave.formats.reader import WHITESPACE, AnswerReader, Reading
from cleave.formats.rules import NEWLINE, LarkRules, Signature, literal
from cleave.formats.sections import SectionCalls

SECTION, SECTION_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, CALL_END, SEPARATOR = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"
FENCE = "```"


class DeepSeek(SectionCalls):
    name = "deepseek-v3.1"
    aliases: tuple[str, ...] = ("deepseek-v31",)
    signs: tuple[str, ...] = (SECTION,)
    openers = (SECTION, CALL)
    markers = (SECTION_END, CALL_END, SEPARATOR)
    goes_on = True

    def write_call(self, call: PastCall, index: int) -> str:
        return call.name + SEPARATOR + dumps(call.arguments)

    def read_call(self, reader: AnswerReader) -> Reading[bool]:
        name = yield from reader.before("<")
        if not (yield from reader.take(SEPARATOR)):
            return False
        if name == "function":
            name = (yield from reader.before("\n", "{", "<", FENCE)) or name
            yield from reader.space()
            yield from reader.take(f"{FENCE}json", FENCE)
        return (yield from read_arguments(reader, name.strip(WHITESPACE), CALL_END, FENCE))

    def call_rule(self, rules: LarkRules, function: Signature) -> str:
        return f"{literal(function.name)} {rules.marker(SEPARATOR)} {rules.arguments(function)}"


class FencedDeepSeek(DeepSeek):
    name = "deepseek-v3"
    aliases = ("deepseek-v3",)
    signs = (SECTION, f"{FENCE}json")
    goes_on = False

    def write_call(self, call: PastCall, index: int) -> str:
        return f"function{SEPARATOR}{call.name}\n{FENCE}json\n{dumps(call.arguments)}\n{FENCE}"

    def call_rule(self, rules: LarkRules, function: Signature) -> str:
        head = literal(f"{function.name}\n{FENCE}json\n")
        return f'"function" {rules.marker(SEPARATOR)} {head} {rules.arguments(function)} {NEWLINE} {literal(FENCE)}'
