"""Renders a conversation, and tells what its template wrote from what its users wrote.

Users' text could hold a special token whole, in pieces that the template joins, or around something that the template
cuts out. But every such token has a first character. So the conversation is rendered a second time with stand-ins for
the characters that special tokens begin with, and a token that is still there is the template's own.
"""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from cleave.errors import ContextLengthExceeded, InvalidRequest
from cleave.formats.base import THINK
from cleave.preprocessor.conversation import Conversation, Turn, text_of
from cleave.preprocessor.dialect import Dialect, new_sign
from cleave.preprocessor.tools import Tools
from cleave.text.tokenizer import Tokenizer

# Rare ideographs: printable and without case, so they pass through repr, tojson and upper unchanged.
_STAND_INS = range(0x20000, 0x2A6D7)


class RenderedChat:
    def __init__(self, conversation: Conversation, tools: Tools, dialect: Dialect, tokenizer: Tokenizer) -> None:
        self.tools = tools
        self._conversation = conversation
        self._dialect = dialect
        self._tokenizer = tokenizer
        self.continued = conversation.continued
        self.text = ""
        self.text = self._first_rendering()

    @property
    def thinking_off(self) -> bool:
        """Whether the request turned it off, by a variable that the template reads."""
        variables, known = self._conversation.variables, self._dialect.template.variables
        return any(not variables.get(name, True) for name in ("enable_thinking", "thinking") if name in known)

    def guarded(self) -> tuple[str, frozenset[int]]:
        """The prompt, and the places in it where a user wrote a special token's text."""
        if self._masked == self._conversation:
            return self.text, frozenset()
        masked = self._render(self._masked)
        if self._control_tokens(masked) == self._control_tokens(self.text):
            return self.text, frozenset()
        text = self.unmasked(masked)
        places = (match.start() for match in self._tokenizer.find_control(text))
        return text, frozenset(place for place in places if masked[place] != text[place])

    def last_turn(self) -> tuple[str, str]:
        """What follows the finished turns, and the text of a message that is continued. Both have stand-ins."""
        sign = new_sign()
        begun = text_of(self._masked.turns[-1]) if self.continued else ""
        return self._render(self._masked, sign).rpartition(sign)[2], begun

    def unmasked(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character)
        return text

    def _first_rendering(self) -> str:
        """By the first fit that the template takes. Some templates refuse a message that quotes their own markers."""
        refusals = []
        for fit in self._dialect.fits(self._conversation):
            self._fit = fit
            for masked in (False, True):
                try:
                    return self.unmasked(self._render(self._masked)) if masked else self._render(self._conversation)
                except ContextLengthExceeded:
                    raise
                except InvalidRequest as refusal:
                    refusals.append(refusal)
        raise refusals[0]

    def _render(self, conversation: Conversation, ending: str = "") -> str:
        if not conversation.continued:
            return self._dialect.render(conversation, self._fit, ending, ending)
        sign = new_sign()
        before, found, after = self._dialect.render(conversation, self._fit, ending, f"{sign} ").rpartition(sign)
        if not found:
            raise InvalidRequest(
                "The chat template does not show the final message, so it cannot be continued.",
                param="continue_final_message",
            )
        # A template that trimmed the space after the sign would have trimmed the message's own too.
        return before if after.startswith(" ") else before.rstrip()

    def _control_tokens(self, text: str) -> list[str]:
        return [match[0] for match in self._tokenizer.find_control(text)]

    @cached_property
    def _stand_ins(self) -> dict[str, str]:
        text = self.text or repr(self._conversation)
        used = frozenset(() if text.isascii() else text)
        free = (character for character in map(chr, _STAND_INS) if character not in used)
        reasoning = self._dialect.reasoning
        firsts = sorted({"<", *(reasoning.opening[0] if reasoning else ""), *self._tokenizer.control_initials})
        firsts = [first for first in firsts if not first.isalnum()]
        stand_ins = dict(zip(firsts, free, strict=False))
        if len(stand_ins) < len(firsts):
            raise InvalidRequest("messages hold every character from U+20000 to U+2A6D6.", param="messages")
        return stand_ins

    @cached_property
    def _masked(self) -> Conversation:
        plain = self._conversation
        turns = [self._mask_turn(turn) for turn in plain.turns]
        return replace(plain, turns=turns, tools=self._mask(plain.tools), variables=self._mask(plain.variables))

    def _mask_turn(self, turn: Turn) -> Turn:
        masked: Turn = self._mask(turn)
        form = self._dialect.reasoning or THINK
        # An assistant's reasoning markers are the model's, and templates look for them. A channel's could forge a turn.
        if turn["role"] == "assistant" and not form.channel:
            for part, plain in zip(masked["content"], turn["content"], strict=True):
                if "text" in plain:
                    pieces = re.split(f"({re.escape(form.opening)}|{re.escape(form.closing)})", plain["text"])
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
