"""Renders a conversation, and tells what its template wrote from what its users wrote.

Users' text could hold a special token whole, in pieces that the template joins, or around something that the template
cuts out. But every such token has a first character. So the conversation is rendered a second time with stand-ins for
the characters that special tokens begin with, and a token that is still there is the template's own.
"""

import re
import secrets
from dataclasses import replace
from functools import cached_property
from typing import Any

from cleave.errors import InvalidRequest
from cleave.preprocessor.conversation import Conversation, Turn
from cleave.preprocessor.dialect import Dialect
from cleave.preprocessor.tools import Tools
from cleave.text.forms import THINK_CLOSE, THINK_OPEN
from cleave.text.tokenizer import Tokenizer

# Rare ideographs: printable and without case, so they pass through repr, tojson and upper unchanged.
_STAND_INS = range(0x20000, 0x2A6D7)
_REASONING_MARKER = re.compile(f"({THINK_OPEN}|{THINK_CLOSE})")


class RenderedChat:
    def __init__(self, conversation: Conversation, tools: Tools, dialect: Dialect, tokenizer: Tokenizer) -> None:
        self.tools = tools
        self._conversation = conversation
        self._dialect = dialect
        self._tokenizer = tokenizer
        self.continued = conversation.continued
        self.text = self._render(conversation)

    def guarded(self) -> tuple[str, frozenset[int]]:
        """The prompt, and the places in it where a user wrote a special token's text."""
        if self._masked == self._conversation:
            return self.text, frozenset()
        masked = self._render(self._masked)
        if self._special_tokens(masked) == self._special_tokens(self.text):
            return self.text, frozenset()
        text = masked
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character)
        places = (match.start() for match in self._tokenizer.find_special(text))
        return text, frozenset(place for place in places if masked[place] != text[place])

    def last_turn(self) -> str:
        """What follows the finished turns: the opening of the reply, with any of it that the request began."""
        sign = _sign()
        finished = len(self._masked.turns) - self._masked.continued
        return self._render(self._masked, [sign] * finished).rpartition(sign)[2]

    def _render(self, conversation: Conversation, endings: list[str] | None = None) -> str:
        if not conversation.continued:
            return self._dialect.render(conversation, endings or ())
        sign = _sign()
        text = self._dialect.render(conversation, [*(endings or [""] * (len(conversation.turns) - 1)), f"{sign} "])
        before, found, after = text.rpartition(sign)
        if not found:
            raise InvalidRequest(
                "The chat template does not show the final message, so it cannot be continued.",
                param="continue_final_message",
            )
        # A template that trimmed the space after the sign would have trimmed the message's own too.
        return before if after.startswith(" ") else before.rstrip()

    def _special_tokens(self, text: str) -> list[str]:
        return [match[0] for match in self._tokenizer.find_special(text)]

    @cached_property
    def _stand_ins(self) -> dict[str, str]:
        free = (character for character in map(chr, _STAND_INS) if character not in self._characters)
        firsts = sorted({THINK_OPEN[0], *self._tokenizer.special_initials})
        stand_ins = dict(zip(firsts, free, strict=False))
        if len(stand_ins) < len(firsts):
            raise InvalidRequest("messages hold every character from U+20000 to U+2A6D6.", param="messages")
        return stand_ins

    @cached_property
    def _characters(self) -> frozenset[str]:
        return frozenset(() if self.text.isascii() else self.text)

    @cached_property
    def _masked(self) -> Conversation:
        plain = self._conversation
        turns = [self._mask_turn(turn) for turn in plain.turns]
        return replace(plain, turns=turns, tools=self._mask(plain.tools), variables=self._mask(plain.variables))

    def _mask_turn(self, turn: Turn) -> Turn:
        masked: Turn = self._mask(turn)
        if turn["role"] == "assistant":  # its reasoning markers are the model's, and templates look for them
            for part, plain in zip(masked["content"], turn["content"], strict=True):
                if "text" in plain:
                    pieces = _REASONING_MARKER.split(plain["text"])
                    pieces[::2] = self._mask(pieces[::2])
                    part["text"] = "".join(pieces)
        return masked

    def _mask(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._mask(key): self._mask(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._mask(item) for item in value]
        if isinstance(value, str):
            for character, stand_in in self._stand_ins.items():
                value = value.replace(character, stand_in)
        return value


def _sign() -> str:
    """Marks a place in a rendering. Digits, because templates change the case of letters."""
    return f"{secrets.randbits(96):030}"
