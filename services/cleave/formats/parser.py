"""Runs a format's parser over an answer, step by step."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from cleave.formats.base import CallFormat, Frame
from cleave.formats.reader import AnswerReader, Finding, Types


@dataclass(frozen=True)
class Syntax:
    """What one job's answers may hold."""

    frame: Frame
    calls: CallFormat | None = None
    names: Container[str] = ()
    types: Mapping[str, Types] = field(default_factory=dict)
    constrained: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return self.frame.markers + (self.calls.openers + self.calls.markers if self.calls else ())


class AnswerParser:
    def __init__(self, syntax: Syntax) -> None:
        self.reader = AnswerReader(syntax.names, syntax.types, constrained=syntax.constrained)
        self._reading = syntax.frame.read(self.reader, syntax.calls)

    def add(self, text: str) -> list[tuple[Finding, str]]:
        """What the text settles."""
        self.reader.feed(text)
        next(self._reading, None)
        events, self.reader.events = self.reader.events, []
        return events

    def finish(self, *, cut: bool) -> list[tuple[Finding, str]]:
        """Half a marker, or a call that never reached its arguments, is text, unless it is cut off after a call."""
        self.reader.ended, self.reader.cut = True, cut
        return [each for each in self.add("") if not (cut and self.reader.called and each[0] is Finding.TEXT)]
