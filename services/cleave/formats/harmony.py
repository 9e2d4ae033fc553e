"""Harmony, for gpt-oss. A reply is a row of messages, and the prompt ends in the first one's header.

<|channel|>analysis<|message|>REASONING<|end|><|start|>assistant
<|channel|>final<|message|>ANSWER<|return|>
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>OBJECT<|call|>

The recipient may also come before the channel, and a message of commentary before a call.
"""

import re
from collections.abc import Sequence

from cleave.formats.base import CallFormat, Frame, PastCall, ReasoningFormat
from cleave.formats.json_calls import dumps, read_arguments
from cleave.formats.reader import AnswerReader, Reading
from cleave.formats.rules import ANY_TEXT, LarkRules, Signature, literal, without

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
ASSISTANT = f"{START}assistant"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_AFTER_BODY = (END, CALL, RETURN, START, CHANNEL)


class Messages(Frame):
    markers = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
    opening = f"{CHANNEL}final{MESSAGE}"

    def read(self, reader: AnswerReader, calls: CallFormat | None) -> Reading[None]:
        while (yield from reader.more()):
            reader.doubt()
            yield from reader.space()
            start = yield from reader.peek(ASSISTANT, START, CHANNEL, MESSAGE, "to=")
            if start == START:  # someone else's message
                break
            if start:
                yield from self._read_header(reader, calls)
            reader.give_up()
            yield from reader.until(*_AFTER_BODY, into=reader.text)
            if (ending := (yield from reader.take(END, CALL, RETURN))) == RETURN:
                break
            if ending:
                reader.marker()
        else:
            return
        reader.end()

    def _read_header(self, reader: AnswerReader, calls: CallFormat | None) -> Reading[None]:
        recipient = _RECIPIENT.search((yield from reader.before(MESSAGE)))
        whole = yield from reader.take(MESSAGE)
        if whole and recipient and calls:
            yield from calls.read(reader, recipient[1])
        elif (whole and not recipient) or reader.cut:
            reader.marker()

    def answer_rule(self, rules: LarkRules, answer: str, *, spaced: bool) -> str:
        header = f'{rules.marker(CHANNEL)} "final" {_content_type(rules)} {rules.marker(MESSAGE)}'
        return f"{header} {answer} {rules.last_marker(RETURN)}"


class Harmony(CallFormat):
    name = "harmony"
    aliases = ("harmony", "openai")
    signs = (CHANNEL, MESSAGE)
    openers = markers = ()
    frame = Messages()
    follows_text = False

    def write(self, calls: Sequence[PastCall]) -> str:
        return ASSISTANT.join(
            f"{CHANNEL}commentary to=functions.{call.name} json{MESSAGE}{dumps(call.arguments)}{CALL}" for call in calls
        )

    def read(self, reader: AnswerReader, opener: str) -> Reading[None]:
        """The header's recipient is the opener."""
        yield from read_arguments(reader, opener, CALL, END)

    def rule(self, rules: LarkRules, opener: str, functions: Sequence[Signature], parallel: bool) -> str:
        channel = f'{rules.marker(CHANNEL)} "commentary"'
        calls = []
        for function in functions:
            recipient = f'" " {literal(f"to=functions.{function.name}")}'
            header = f"({channel} {recipient} | {recipient} {channel}) {_content_type(rules)} {rules.marker(MESSAGE)}"
            calls.append(f"{header} {rules.arguments(function)}")
        return f"{rules.rule(' | '.join(calls))} {rules.last_marker(CALL)}"

    def calls_rule(self, rules: LarkRules, functions: Sequence[Signature], parallel: bool) -> str:
        return self.rule(rules, "", functions, parallel)

    def prose_rule(self, rules: LarkRules, functions: Sequence[Signature], parallel: bool, text: str = ANY_TEXT) -> str:
        text = without(*_AFTER_BODY)
        header = f'{rules.marker(CHANNEL)} "commentary" {rules.marker(MESSAGE)}'
        preamble = f"{header} {rules.ending(text, END)} {rules.marker(ASSISTANT)}"
        answer = self.frame.answer_rule(rules, rules.terminal(without(START, CHANNEL)), spaced=False)
        return f"({preamble})? ({answer} | {self.rule(rules, '', functions, parallel)})"


def _content_type(rules: LarkRules) -> str:
    return rules.rule(f'((" " | " "? {rules.marker(CONSTRAIN)}) "json")?')


REASONING = ReasoningFormat(
    "harmony",
    ("harmony", "openai-gptoss"),
    Harmony.signs,
    opening=f"{CHANNEL}analysis{MESSAGE}",
    closing=END + ASSISTANT,
    opening_head=f"{CHANNEL}analysis",
    closing_head=END,
    frame=Harmony.frame,
    channel=True,
    turn_start=ASSISTANT,
)
