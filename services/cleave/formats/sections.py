"""Calls with JSON arguments that stand together in a section, each between markers of its own."""

from abc import abstractmethod
from collections.abc import Sequence

from cleave.formats.base import CallFormat, PastCall
from cleave.formats.reader import AnswerReader, Reading
from cleave.formats.rules import NEWLINE, LarkRules, Signature


class SectionCalls(CallFormat):
    """`openers` open the section and a call; the first two `markers` close them."""

    repeats = False

    @abstractmethod
    def write_call(self, call: PastCall, index: int) -> str: ...

    @abstractmethod
    def read_call(self, reader: AnswerReader) -> Reading[bool]:
        """Reports what stands between a call's markers, if it is a call."""

    @abstractmethod
    def call_rule(self, rules: LarkRules, function: Signature) -> str: ...

    def write(self, calls: Sequence[PastCall]) -> str:
        written = (self.openers[1] + self.write_call(call, index) + self.markers[1] for index, call in enumerate(calls))
        return self.openers[0] + "".join(written) + self.markers[0]

    def read(self, reader: AnswerReader, opener: str) -> Reading[None]:
        if opener == self.openers[0]:
            yield from reader.space()
            opener = yield from reader.take(self.openers[1])
        while opener and (yield from self.read_call(reader)):
            yield from reader.skip(self.markers[1], also="}`")
            opener = "" if (yield from reader.skip(self.markers[0])) else (yield from reader.take(self.openers[1]))

    def rule(self, rules: LarkRules, opener: str, functions: Sequence[Signature], parallel: bool) -> str:
        begin, end = rules.marker(self.openers[1]), rules.marker(self.markers[1])
        call = rules.rule(f"({' | '.join(self.call_rule(rules, function) for function in functions)}) {end} {NEWLINE}")
        calls = f"{call} ({begin} {call})*" if parallel else call
        return f"{f'{NEWLINE} {begin}' if opener == self.openers[0] else ''} {calls} {rules.marker(self.markers[0])}"
