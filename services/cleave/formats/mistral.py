"""Mistral. Newer models write the first of these for each call, some without the id; Nemo and older write the second.

[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]OBJECT
[TOOL_CALLS][{"name": NAME, "arguments": OBJECT, "id": ID}, ...]
"""

from collections.abc import Sequence

from cleave.formats.base import CallFormat, PastCall, ReasoningFormat
from cleave.formats.json_calls import call_rule, dumps, list_rule, read_arguments, read_list, write_call
from cleave.formats.reader import WHITESPACE, AnswerReader, Reading
from cleave.formats.rules import LarkRules, Signature, literal

OPEN, CALL_ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
ID_LENGTH = 9  # the templates take no other


class Mistral(CallFormat):
    name = "mistral"
    aliases = ("mistral",)
    signs: tuple[str, ...] = (OPEN, ARGUMENTS)
    openers = (OPEN,)
    markers = (CALL_ID, ARGUMENTS)

    def new_id(self, digest: str, name: str, number: int) -> str:
        return digest[:ID_LENGTH]

    def write(self, calls: Sequence[PastCall]) -> str:
        return "".join(OPEN + call.name + ARGUMENTS + dumps(call.arguments) for call in calls)

    def read(self, reader: AnswerReader, opener: str) -> Reading[None]:
        yield from reader.space()
        if (yield from reader.peek("[", "{")):
            yield from read_list(reader)
            return
        name = yield from reader.before("[", "{")
        if (yield from reader.take(CALL_ID)):
            yield from reader.before("[", "{")
        yield from reader.take(ARGUMENTS)
        yield from read_arguments(reader, name.strip(WHITESPACE))

    def rule(self, rules: LarkRules, opener: str, functions: Sequence[Signature], parallel: bool) -> str:
        between = rules.rule(f"({rules.marker(CALL_ID)} /[a-zA-Z0-9]{{{ID_LENGTH}}}/)? {rules.marker(ARGUMENTS)}")
        return rules.rule(" | ".join(f"{literal(each.name)} {between} {rules.arguments(each)}" for each in functions))


class ListedMistral(Mistral):
    name = "mistral-list"
    signs = (OPEN,)
    repeats = False

    def write(self, calls: Sequence[PastCall]) -> str:
        return f"{OPEN}[{', '.join(map(write_call, calls))}]"

    def rule(self, rules: LarkRules, opener: str, functions: Sequence[Signature], parallel: bool) -> str:
        return list_rule(call_rule(rules, functions, more=f'/, "id": "[a-zA-Z0-9]{{{ID_LENGTH}}}"/?'), parallel)


REASONING = ReasoningFormat("mistral", ("mistral",), ("[THINK]",), "[THINK]", "[/THINK]", "[THINK", "[/THINK")
