"""Follows a choice's reasoning token by token: the one state machine behind the sampler and the postprocessor."""

import re
from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from cleave.v1.job_pb2 import JobReasoning
from cleave.v1.plan_pb2 import Plan


class Kind(Enum):
    REASONING = auto()
    ANSWER = auto()
    # A marker, or with no bytes the place where a budget cut the reasoning. A character unfinished here is dropped.
    MARKER = auto()


class Piece(NamedTuple):
    kind: Kind
    data: bytes


@cache
def _marker_pattern(opening: bytes, closing: bytes) -> re.Pattern[bytes]:
    """Matches either marker, or the beginning of one at the end of the bytes."""
    beginnings = sorted({re.escape(marker[:k]) for marker in (opening, closing) for k in range(1, len(marker))})
    return re.compile(b"%s|%s|(?:%s)\\Z" % (re.escape(opening), re.escape(closing), b"|".join(beginnings)))


class ReasoningTracker:
    """Its state is a function of the plan and the tokens fed, so feeding them again rebuilds it."""

    def __init__(self, plan: Plan, token_bytes: Sequence[bytes]) -> None:
        self.thinking = plan.state == JobReasoning.OPEN
        # A marker's tokens are counted where they fall, and taken back once it has opened or closed reasoning.
        self.thinking_tokens = 0
        self.answer_tokens = 0
        # The beginning of a marker, kept back until it is known to be one or not.
        self.held = b""
        self.was_cut = False  # by the budget
        self._plan = plan
        self._token_bytes = token_bytes
        self._opening, self._closing = plan.open_marker, plan.close_marker
        self._pattern = _marker_pattern(self._opening, self._closing)
        self._free_tokens = plan.free_tokens if plan.HasField("free_tokens") else None
        self._unopened = plan.state == JobReasoning.UNOPENED
        self._markers_are_text = plan.state == JobReasoning.CLOSED  # as they are once the answer has begun
        self._spent = False  # no reasoning opens any more
        self._tokens_at_opening = 0
        self._newline_tokens = 0  # one may come before the opening marker
        self._held_starts: list[int] = []  # where tokens begin in `held`
        self._sentence_said = False
        self._forced: deque[int] = deque()
        self._cut_if_spent()

    @property
    def forced(self) -> int | None:
        """The token that the budget demands next."""
        return self._forced[0] if self._forced else None

    @property
    def may_open_first(self) -> bool:
        """Whether all tokens so far could be the beginning of the marker that first opens reasoning."""
        return (
            self._unopened
            and not self._markers_are_text
            and self.answer_tokens == self._newline_tokens + len(self._held_starts)
            and self._opening.startswith(self.held)
        )

    @property
    def must_answer(self) -> bool:
        """Whether the budget is spent, and the answer has yet to begin."""
        return self._spent and not self._markers_are_text

    @property
    def closing_bytes(self) -> int:
        """How many bytes of the closing marker stand."""
        return len(self.held) if self._closing.startswith(self.held) else 0

    def closing_tokens(self) -> Sequence[int]:
        """The tokens that close the reasoning from here."""
        return self._plan.closings[self.closing_bytes].ids

    def feed(self, token_id: int, *, mute: bool = False) -> list[Piece]:
        """The bytes that this token settles, in order. A mute token gives none of its own unless it is a marker."""
        token = self._token_bytes[token_id]
        if self.thinking:
            self.thinking_tokens += 1
        else:
            self.answer_tokens += 1
        if self._forced and self._forced.popleft() != token_id:
            self._forced.clear()

        pieces = self._split(token) if token else []
        if mute and pieces and pieces[-1].kind is not Kind.MARKER:
            kind, data = pieces.pop()
            if data := data.removesuffix(token):
                pieces.append(Piece(kind, data))
        if self._cut_if_spent() and not self.closing_bytes:
            pieces += [*self.flush(), Piece(Kind.MARKER, b"")]
        return pieces

    def flush(self) -> list[Piece]:
        """Releases what is held back when the reply ends, unless it is the part of a forced marker that fitted."""
        if self._forced and self.closing_bytes:
            self.thinking_tokens -= len(self._held_starts)
            self.held = b""
        held, self.held, self._held_starts = self.held, b"", []
        return [self._text(held)] if held else []

    def _text(self, data: bytes) -> Piece:
        if not self.thinking and data.strip():
            self._markers_are_text = True
        return Piece(Kind.REASONING if self.thinking else Kind.ANSWER, data)

    def _split(self, token: bytes) -> list[Piece]:
        data, starts = self.held + token, [*self._held_starts, len(self.held)]
        self.held, self._held_starts = b"", []
        if self._unopened and self.answer_tokens == 1 and token == b"\n":
            self._newline_tokens = 1
        elif self._plan.constrained and not self.thinking and not self._opening.startswith(data[: len(self._opening)]):
            self._markers_are_text = True

        pieces = []
        at = 0
        while not self._markers_are_text and (found := self._pattern.search(data, at)):
            begin, end = found.span()
            if begin > at:
                pieces.append(self._text(data[at:begin]))
            inside = [start - begin for start in starts if begin <= start < end]
            whole = found[0] in (self._opening, self._closing)
            if self._markers_are_text or (whole and self._spent):
                pieces.append(self._text(found[0]))
            elif whole:
                pieces.append(Piece(Kind.MARKER, found[0]))
                self._cross(found[0], tokens=len(inside))
            else:
                self.held, self._held_starts = found[0], inside
            at = end
        if at < len(data):
            pieces.append(self._text(data[at:]))
        return pieces

    def _cross(self, marker: bytes, tokens: int) -> None:
        # A marker that changes nothing keeps its count, or repeating it would get around every limit.
        if self.thinking and marker == self._closing:
            self.thinking = False
            self.thinking_tokens -= tokens
            self._markers_are_text = self._plan.constrained
            # Empty reasoning costs nothing, so it could otherwise repeat for ever.
            empty = self._free_tokens is not None and self.thinking_tokens == self._tokens_at_opening
            self._spent = self.was_cut or empty
            self._forced.clear()
        elif not self.thinking and marker == self._opening:
            self._tokens_at_opening = self.thinking_tokens
            self.thinking = True
            self.answer_tokens = 0 if self._unopened else self.answer_tokens - tokens
            self._unopened = False

    def _cut_if_spent(self) -> bool:
        if not self.thinking or self._forced or self._free_tokens is None or self.thinking_tokens < self._free_tokens:
            return False
        if not self.closing_bytes and not self._sentence_said:
            self._sentence_said = True
            self._forced.extend(self._plan.sentence)
        self._forced.extend(self.closing_tokens())
        self.was_cut = True
        return True
