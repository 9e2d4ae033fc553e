"""Writes an llguidance grammar rule by rule. Methods give Lark expressions, in which users' text stays text."""

import json
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cleave.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 4 << 20
ANY_TEXT = "/(?s:.*)/"
GAP = r"/\n{1,2}/?"
NEWLINE = r'"\n"?'
# Enough to indent, and no more: given free rein, a small model pads until max_tokens.
_WHITESPACE = r"[ ]|\n[ \t]{0,20}"

Schema = dict[str, Any]
Part = dict[str, Any]  # one entry of llguidance's list of grammars; the first refers to the others as @name


class NoGrammar(Exception):
    """The message says what no grammar can hold a reply to."""


@dataclass(frozen=True)
class Signature:
    name: str
    schema: Schema  # of its arguments, as llguidance can compile it
    exact: bool  # or else what cannot be enforced is passed over


def literal(text: str) -> str:
    """Lark writes a string as JSON does, but takes no bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def without(*texts: str) -> str:
    """For a terminal: any text that holds none of these."""
    return f"({ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(literal, texts))}) {ANY_TEXT}))"


def json_part(schema: Schema) -> Part:
    return {"json_schema": {**schema, "x-guidance": {"whitespace_pattern": _WHITESPACE}}}


def serialized(*parts: Part) -> str:
    return json.dumps({"grammars": parts}, ensure_ascii=False, separators=(",", ":"))


class LarkRules:
    def __init__(self, tokenizer: "Tokenizer") -> None:
        self._tokenizer = tokenizer
        self._names: dict[Hashable, str] = {}
        self._lines: list[str] = []
        self._parts: list[Part] = []
        self._size = 0

    def grammar(self, start: str) -> str:
        return serialized({"name": "reply", "lark_grammar": "\n".join([f"start: {start}", *self._lines])}, *self._parts)

    def is_special(self, text: str) -> bool:
        return text in self._tokenizer.special_texts

    def marker(self, text: str) -> str:
        """The format's own text, in which a special token's text is that token."""
        pieces, at = [], 0
        for found in self._tokenizer.find_special(text):
            pieces += [literal(text[at : found.start()]), f"<[{self._tokenizer.token_id(found[0])}]>"]
            at = found.end()
        return " ".join(piece for piece in [*pieces, literal(text[at:])] if piece != '""')

    def last_marker(self, text: str) -> str:
        """One that may end the reply. An end token needs no rule: it is allowed once the grammar is done."""
        return "" if self._tokenizer.token_id(text) in self._tokenizer.end_ids else f"({self.marker(text)})?"

    def ending(self, terminal: str, marker: str) -> str:
        """Text, then a marker. The lexer never steps back, so a marker that is text has to be in the same terminal."""
        if self.is_special(marker):
            return f"{self.terminal(terminal)} {self.marker(marker)}"
        return self.terminal(f"({terminal}) {literal(marker)}")

    def lead(self, text: str, marker: str) -> str:
        """Text up to the first time that the marker comes, as its token or spelled out."""
        lazy = self.named(("lead", text, marker), lambda: f"{text} {literal(marker)}", "[lazy]")
        return f"({lazy} | {text} {self.marker(marker)})" if self.is_special(marker) else lazy

    def rule(self, body: str) -> str:
        return self.named(body, lambda: body)

    def terminal(self, body: str) -> str:
        return self.named(("terminal", body), lambda: body, kind="T")

    def named(self, key: Hashable, body: Callable[[], str], options: str = "", kind: str = "r") -> str:
        """One rule for each key. Its body may refer to it."""
        if key not in self._names:
            name = self._names[key] = f"{kind}{len(self._names)}"
            line = f"{name}{options}: {body()}"
            self._lines.append(line)
            self._count(len(line))
        return self._names[key]

    def part(self, part: Part) -> str:
        key = ("part", serialized(part))
        if key not in self._names:
            self._names[key] = f"g{len(self._names)}"
            self._parts.append({**part, "name": self._names[key]})
            self._count(len(key[1]))
        return f"@{self._names[key]}"

    def arguments(self, function: Signature) -> str:
        """As JSON."""
        return self.part(json_part(function.schema))

    def _count(self, characters: int) -> None:
        self._size += characters
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise NoGrammar(f"it makes a grammar of over {MAX_GRAMMAR_CHARACTERS} characters")
