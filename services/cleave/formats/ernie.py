"""ERNIE's thinking models. The template opens the reasoning, and Hermes' calls stand outside the response.

REASONING
</think>
<response>
ANSWER
</response>
"""

from cleave.formats.base import CallFormat, Frame, ReasoningFormat
from cleave.formats.reader import AnswerReader, Reading
from cleave.formats.rules import ANY_TEXT, GAP, NEWLINE, LarkRules

OPEN, CLOSE = "<response>", "</response>"


class Response(Frame):
    markers = (OPEN, CLOSE)
    opening = OPEN

    def read(self, reader: AnswerReader, calls: CallFormat | None) -> Reading[None]:
        openers, inside, quoted = calls.openers if calls else (), False, 0  # the answer's own tags that are open
        if calls:
            yield from calls.read_bare(reader)
        while marker := (yield from reader.until(OPEN, CLOSE, *(() if inside else openers), into=reader.text)):
            if calls and marker in openers:
                yield from calls.read_opened(reader, marker)
                continue
            reader.doubt()
            yield from reader.take(marker)
            if marker == OPEN and not (inside or reader.answered):
                inside = True
                reader.marker()
            elif marker == OPEN:
                quoted += inside
            else:
                gap = yield from reader.space()
                # An output format's own text may hold this marker, so there it is one only before a call or the end.
                if (inside and not (quoted or reader.constrained)) or (yield from _ends_answer(reader, openers)):
                    inside = False
                    reader.marker()
                    reader.text(gap)
                quoted = max(quoted - 1, 0) * inside
            reader.give_up()

    def answer_rule(self, rules: LarkRules, answer: str, *, spaced: bool) -> str:
        # The closing marker is optional because a pattern like .* takes it in, and would then never be let go.
        return f"{GAP} {rules.marker(OPEN)} {NEWLINE} {answer} ({NEWLINE} {rules.marker(CLOSE)} {NEWLINE})?"

    def prose_rule(self, rules: LarkRules, prose: str) -> str:
        special = " | ".join(rules.marker(marker) for marker in self.markers if rules.is_special(marker))
        return f"({rules.terminal(ANY_TEXT)} ({special}))* {prose}" if special else prose


def _ends_answer(reader: AnswerReader, openers: tuple[str, ...]) -> Reading[bool]:
    return bool((yield from reader.peek(*openers))) or not (yield from reader.more())


REASONING = ReasoningFormat("ernie-x1", ("ernie-x1", "ernie45"), ("think>", OPEN), frame=Response())
