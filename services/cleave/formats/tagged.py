"""Arguments as a tag for each, whose value is bare text if it is a string and JSON if not."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from cleave.formats.base import CallFormat
from cleave.formats.json_calls import dumps
from cleave.formats.outline import Outline
from cleave.formats.reader import AnswerReader, Reading, Sink
from cleave.formats.rules import NEWLINE, LarkRules, NoGrammar, Signature, json_part, literal
from cleave.formats.values import check_keywords, escaped, members, others, spellings, string_terminal, typed

_ANY_KEY = r"/[^<>\n]+/"


class TaggedCalls(CallFormat):
    typed = True
    key_open: str
    value_close: str
    arguments_close: tuple[str, ...]  # any of these follows the last argument
    padding = ""  # around a value

    @abstractmethod
    def read_key(self, reader: AnswerReader) -> Reading[str]:
        """What lies between `key_open` and the value."""

    @abstractmethod
    def key_rule(self, rules: LarkRules, key: str) -> str:
        """From `key_open` to the value, given the rule for the key's own text."""

    @staticmethod
    def write_value(value: Any) -> str:
        return value if isinstance(value, str) else dumps(value)

    def read_arguments(self, reader: AnswerReader, name: str) -> Reading[None]:
        """Strings are streamed, and other values come whole."""
        types, separator = reader.types.get(name, {}), ""
        reader.call(name)
        reader.arguments("{")
        yield from reader.space()
        while (yield from reader.take(self.key_open)):
            key = yield from self.read_key(reader)
            if reader.cut and not (yield from reader.more()):
                return
            reader.arguments(f"{separator}{dumps(key)}: ")
            kinds, separator = types.get(key, types.get("", ())), ", "
            if list(kinds) == ["string"]:
                reader.arguments('"')
                closed = yield from self._read_value(reader, lambda text: reader.arguments(escaped(text)))
                reader.arguments('"' if closed or not reader.cut else "")
            else:
                pieces: list[str] = []
                closed = yield from self._read_value(reader, pieces.append)
                reader.arguments(typed("".join(pieces), kinds) if closed or not reader.cut else "".join(pieces))
        if (yield from reader.peek(*self.arguments_close)) or not reader.cut:
            reader.arguments("}")

    def _read_value(self, reader: AnswerReader, into: Sink) -> Reading[bool]:
        """A value may hold its own closing tag. That ends it only before another argument or the call's end."""
        closers = (self.padding + self.value_close, self.value_close)
        unclosed = f"\n{self.arguments_close[0]}\n</tool_call>"  # a model may forget the last value's
        while (marker := (yield from reader.until(*closers, unclosed, into=into))) in closers:
            tag = yield from reader.take(marker)
            gap = yield from reader.space()
            if (yield from reader.peek(self.key_open, *self.arguments_close)) or not (yield from reader.more()):
                return True
            if self.padding and gap.endswith(self.padding) and (yield from reader.peek(self.value_close)):
                gap = gap.removesuffix(self.padding)
            into(tag + gap)
        yield from reader.space()
        return bool(marker)

    def arguments_rule(self, rules: LarkRules, function: Signature) -> str:
        outline = Outline(function.schema)
        options = []
        for branch in outline.branches(function.schema):
            if function.exact:
                check_keywords(branch)
            tags = [
                f"({self._tag(rules, literal(name), outline, schema, function.exact)}){'' if needed else '?'}"
                for name, schema, needed in members(branch)
            ]
            if (schema := others(branch)) is not False:
                tags.append(f"({self._tag(rules, _ANY_KEY, outline, schema, function.exact)})*")
            options.append(" ".join(tags) or '""')
        return _one_of(rules, options)

    def _tag(self, rules: LarkRules, key: str, outline: Outline, schema: Any, exact: bool) -> str:
        options = []
        for branch in outline.branches(schema):
            kind = branch.get("type", "string")
            if kind == "string":
                if exact:
                    check_keywords(branch)
                text = string_terminal(branch, self.value_close, f"\n{self.arguments_close[0]}\n", exact=exact)
            elif "enum" in branch or kind in ("boolean", "null"):
                values = branch.get("enum") or ([True, False] if kind == "boolean" else [None])
                text = f"({' | '.join(literal(word) for value in values for word in spellings(value))})"
            else:
                value = rules.part(json_part(outline.standalone(branch)))
                options.append(f"{value} {NEWLINE if self.padding else ''} {rules.marker(self.value_close)}")
                continue
            options.append(rules.ending(f"{text} {literal(self.padding)}", self.value_close))
        return f"{self.key_rule(rules, key)} {_one_of(rules, options)} {NEWLINE}"


def _one_of(rules: LarkRules, options: Sequence[str]) -> str:
    if not options:
        raise NoGrammar("no value satisfies it")
    return rules.rule(" | ".join(options))
