"""Llama 3.1 to 3.3. A reply that begins with such an object is a call, and so is one after <|python_tag|>.

{"name": NAME, "parameters": OBJECT}
"""

from collections.abc import Sequence

from cleave.formats.base import CallFormat, PastCall
from cleave.formats.json_calls import dumps, no_bare_call, read_call, write_call
from cleave.formats.reader import AnswerReader, Reading
from cleave.formats.rules import ANY_TEXT, GAP, LarkRules, Signature, literal

TAG = "<|python_tag|>"
# Piece by piece, as a JSON answer is read, since the lexer cannot step back from a longer one.
_START = '"{" ' + literal('"name"')


class Llama3(CallFormat):
    name = "llama3"
    aliases = ("llama3-json", "llama4-json")
    signs = ("<|start_header_id|>", "ipython", '"parameters"')
    openers = (TAG,)
    markers = ()
    repeats = follows_text = False

    def write(self, calls: Sequence[PastCall]) -> str:
        return "; ".join(write_call(call, "parameters") for call in calls)

    def read_bare(self, reader: AnswerReader) -> Reading[None]:
        reader.doubt()
        yield from self.read(reader, "")
        reader.give_up()

    def read(self, reader: AnswerReader, opener: str) -> Reading[None]:
        while (yield from read_call(reader, bare=True)):
            yield from reader.skip(";", ",")

    def rule(self, rules: LarkRules, opener: str, functions: Sequence[Signature], parallel: bool) -> str:
        return f"{_START} {self._after_start(rules, functions, parallel)}"

    def calls_rule(self, rules: LarkRules, functions: Sequence[Signature], parallel: bool) -> str:
        tag = f"({rules.marker(TAG)})?" if rules.is_special(TAG) else ""
        return f"{GAP} {tag} {self.rule(rules, TAG, functions, parallel)}"

    def prose_rule(self, rules: LarkRules, functions: Sequence[Signature], parallel: bool, text: str = ANY_TEXT) -> str:
        bare = rules.terminal(r'/\s{0,2}\{"name"/')
        prose = super().prose_rule(rules, functions, parallel, no_bare_call())
        return f"({bare} {self._after_start(rules, functions, parallel)} | {prose})"

    def _after_start(self, rules: LarkRules, functions: Sequence[Signature], parallel: bool) -> str:
        key = literal('"parameters"')
        calls = (f'{literal(dumps(each.name))} "," " " {key} ":" " " {rules.arguments(each)}' for each in functions)
        call = rules.rule(f'":" " " ({" | ".join(calls)}) "}}"')
        return f'{call} ("; " {_START} {call})*' if parallel else call
