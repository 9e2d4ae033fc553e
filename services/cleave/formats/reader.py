"""Reads an answer as it is generated, each character once.

A format's parser is a generator over an `AnswerReader`. It is written as if it had the whole text, and pauses wherever
the reader needs more. So what it finds cannot depend on how the text is cut into steps.
"""

import re
from collections.abc import Callable, Container, Generator, Mapping, Sequence
from enum import Enum, auto
from functools import cache
from typing import TypeVar

WHITESPACE = " \t\r\n"

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]
Types = Mapping[str, Sequence[str]]  # JSON Schema's, by parameter; under "" for one that is not declared


class Finding(Enum):
    TEXT = auto()
    MARKER = auto()  # which sets the text around it apart
    CALL = auto()  # with the tool's name
    ARGUMENTS = auto()  # a piece of the last call's JSON
    END = auto()  # the model has handed the turn over


@cache
def _pattern(markers: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """Matches the longest marker, or as the group `begun` what may yet become one."""
    begun = sorted({re.escape(marker[:k]) for marker in markers for k in range(1, len(marker)) if not ended})
    whole = [re.escape(marker) for marker in sorted(markers, key=len, reverse=True)]
    firsts = "".join(re.escape(marker[0]) for marker in markers)
    return re.compile(rf"(?=[{firsts}])(?:(?P<begun>{'|'.join(begun) or '(?!)'})\Z|{'|'.join(whole)})")


@cache
def _run_of(characters: str) -> re.Pattern[str]:
    return re.compile(f"[{re.escape(characters)}]*")


class AnswerReader:
    def __init__(self, names: Container[str], types: Mapping[str, Types], *, constrained: bool = False) -> None:
        self.names = names  # of the tools that may be called
        self.types = types
        self.constrained = constrained  # by a grammar
        self.events: list[tuple[Finding, str]] = []
        self.ended = False
        self.cut = False  # it ended for its length, so what is open stays open
        self.calling = False  # a call's arguments are being read
        self.called = False  # it has had a call
        self.reasoned = False  # reasoning came before it
        self.answered = False  # some text was more than whitespace
        self._text = ""
        self._at = 0
        self._doubted: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    @property
    def unread(self) -> int:
        return len(self._text) - self._at

    @property
    def unsettled(self) -> int:
        """How many of the last characters may yet turn out to be text."""
        return sum(map(len, self._doubted or ())) + self.unread

    # Reading

    def more(self) -> Reading[bool]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at < len(self._text)

    def peek(self, *markers: str) -> Reading[str]:
        """The one that comes next, or ""."""
        while markers and (yield from self.more()):
            found = _pattern(markers, self.ended).match(self._text, self._at)
            if not (found and found["begun"]):
                return found[0] if found else ""
            yield
        return ""

    def take(self, *markers: str) -> Reading[str]:
        marker = yield from self.peek(*markers)
        return self._advance(self._at + len(marker))

    def character(self) -> Reading[str]:
        return self._advance(self._at + 1) if (yield from self.more()) else ""

    def until(self, *markers: str, into: Sink) -> Reading[str]:
        """Reads up to the first of the markers, which it gives and leaves unread. At the end it gives ""."""
        while True:
            found = _pattern(markers, self.ended).search(self._text, self._at) if markers else None
            if text := self._advance(found.start() if found else len(self._text)):
                into(text)
            if found and not found["begun"]:
                return found[0]
            if self.ended:
                return ""
            yield

    def before(self, *markers: str) -> Reading[str]:
        """The text that `until` reads."""
        pieces: list[str] = []
        yield from self.until(*markers, into=pieces.append)
        return "".join(pieces)

    def space(self, also: str = "") -> Reading[str]:
        pieces = []
        while (yield from self.more()):
            found = _run_of(WHITESPACE + also).match(self._text, self._at)
            assert found
            pieces.append(self._advance(found.end()))
            if self._at < len(self._text):
                break
        return "".join(pieces)

    def skip(self, *markers: str, also: str = "") -> Reading[bool]:
        """Drops a marker that comes next after spaces. Without one, the spaces are in doubt."""
        self.doubt()
        yield from self.space(also)
        if found := bool((yield from self.take(*markers))):
            self.marker()
        return found

    def _advance(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if self._doubted is not None:
            self._doubted.append(text)
        return text

    # Reporting

    def doubt(self) -> None:
        """What is read from here on is text, unless a call or a marker is reported before `give_up`."""
        self.calling = False
        if self._doubted is None:
            self._doubted = []

    def give_up(self) -> None:
        text, self._doubted, self.calling = "".join(self._doubted or ()), None, False
        self.text(text)

    def text(self, text: str) -> None:
        if text:
            self.answered = self.answered or bool(text.strip(WHITESPACE))
            self.events.append((Finding.TEXT, text))

    def marker(self) -> None:
        self._doubted = None
        self.events.append((Finding.MARKER, ""))

    def call(self, name: str) -> None:
        self._doubted, self.calling, self.called = None, True, True
        self.events.append((Finding.CALL, name))

    def arguments(self, piece: str) -> None:
        self.events.append((Finding.ARGUMENTS, piece))

    def end(self) -> None:
        self.marker()
        self.events.append((Finding.END, ""))
