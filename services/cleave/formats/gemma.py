"""Gemma 4. Arguments are like JSON, but keys are bare and sorted, and strings stand unescaped between markers.

<|channel>thought\\nREASONING<channel|><|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:[1,2]}<tool_call|><|tool_response>
"""

from collections.abc import Sequence
from typing import Any

from cleave.formats.base import CallFormat, PastCall, ReasoningFormat
from cleave.formats.json_calls import dumps, read_value
from cleave.formats.outline import Outline
from cleave.formats.reader import WHITESPACE, AnswerReader, Reading, Types
from cleave.formats.rules import LarkRules, NoGrammar, Schema, Signature, json_part, literal
from cleave.formats.values import (
    check_keywords,
    escaped,
    item_counts,
    members,
    others,
    spellings,
    string_terminal,
    typed,
)

OPEN, CLOSE, QUOTE, RESULT = "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"
_ALL_TYPES = {"type": ["string", "number", "boolean", "null", "array", "object"]}


class Gemma(CallFormat):
    name = "gemma4"
    aliases = ("gemma4",)
    signs = openers = (OPEN,)
    markers = (CLOSE, QUOTE, RESULT)
    typed = goes_on = True
    own_lines = False

    def write(self, calls: Sequence[PastCall]) -> str:
        return "".join(f"{OPEN}call:{call.name}{_written(call.arguments)}{CLOSE}" for call in calls)

    def read(self, reader: AnswerReader, opener: str) -> Reading[None]:
        yield from reader.space()
        if not (yield from reader.take("call:")):
            return
        name = (yield from reader.before("{", "<")).strip(WHITESPACE)
        if name in reader.names and (yield from reader.take("{")):
            reader.call(name)
            yield from _read_object(reader, reader.types.get(name, {}))
            yield from reader.skip(CLOSE, also="}")
            if (yield from reader.skip(RESULT)):
                reader.end()

    def rule(self, rules: LarkRules, opener: str, functions: Sequence[Signature], parallel: bool) -> str:
        calls = (f"{literal(f'call:{each.name}')} {_Values(rules, each).rule(each.schema)}" for each in functions)
        return rules.rule(f"({' | '.join(calls)}) {rules.marker(CLOSE)} {rules.last_marker(RESULT)}")


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(value[key])}" for key in sorted(value, key=str.lower)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return QUOTE + value + QUOTE if isinstance(value, str) else dumps(value)


def _read_object(reader: AnswerReader, types: Types) -> Reading[None]:
    """Streams it as JSON, from after its opening brace."""
    closers, separator = ["}"], ""
    reader.arguments("{")
    while closers:
        yield from reader.space(",")
        if (yield from reader.take("}", "]")):
            reader.arguments(closers.pop())
            separator = ", "
            continue
        if (yield from reader.peek(CLOSE)) or not (yield from reader.more()):
            reader.arguments("" if reader.cut else "".join(reversed(closers)))
            return
        kinds: Sequence[str] = ()
        word = ""
        if closers[-1] == "}":
            key, word = yield from _read_key(reader, types if len(closers) == 1 else {})
            if reader.cut and not (word or (yield from reader.more())):
                return
            separator += f"{dumps(key)}: "
            kinds = types.get(key, ()) if len(closers) == 1 else ()
        reader.arguments(separator)
        separator = ", "
        if word:
            reader.arguments(typed(word, kinds))
        elif (yield from reader.take(QUOTE)):
            reader.arguments('"')
            yield from reader.until(QUOTE, into=lambda text: reader.arguments(escaped(text)))
            reader.arguments('"' if (yield from reader.take(QUOTE)) or not reader.cut else "")
        elif bracket := (yield from reader.take("{", "[")):
            reader.arguments(bracket)
            closers.append("}" if bracket == "{" else "]")
            separator = ""
        elif (yield from reader.peek('"')):
            reader.arguments(typed((yield from read_value(reader)), ["null"]))
        else:
            reader.arguments(typed((yield from reader.before(",", "}", "]", CLOSE)).strip(WHITESPACE), kinds))


def _read_key(reader: AnswerReader, declared: Types) -> Reading[tuple[str, str]]:
    """And its value, if that is a bare word. A key may hold colons, so it ends at the last one before a value."""
    key = _bare((yield from reader.before(":", "}", CLOSE)))
    yield from reader.take(":")
    yield from reader.space()
    if (yield from reader.peek(QUOTE, "{", "[", '"')):
        return key, ""
    word = (yield from reader.before(",", "}", "]", CLOSE, f":{QUOTE}", ":{", ":[")).strip(WHITESPACE)
    if (yield from reader.take(":")):
        return _bare(f"{key}:{word}"), ""
    more, colon, last = word.rpartition(":")
    longer = _bare(f"{key}:{more}")
    if colon and (longer in declared or (key not in declared and not typed(last, ()).startswith('"'))):
        return longer, last
    return key, word


def _bare(key: str) -> str:
    return key.replace(QUOTE, "").strip(WHITESPACE + '"')


class _Values:
    """The rules for one function's values."""

    def __init__(self, rules: LarkRules, function: Signature) -> None:
        self._rules = rules
        self._function = function
        self._outline = Outline(function.schema)

    def rule(self, schema: Any) -> str:
        return self._rules.named((self._function.name, dumps(schema)), lambda: self._options(schema))

    def _options(self, schema: Any) -> str:
        branches = self._outline.branches(schema)
        if not branches:
            raise NoGrammar("no value satisfies it")
        return " | ".join(map(self._branch, branches))

    def _branch(self, schema: Schema) -> str:
        rules, exact, kind = self._rules, self._function.exact, schema.get("type")
        if exact:
            check_keywords(schema)
        if kind is None:
            return self.rule(schema | _ALL_TYPES)
        if kind == "string":
            return f"{rules.marker(QUOTE)} {rules.ending(string_terminal(schema, QUOTE, exact=exact), QUOTE)}"
        if kind == "null":
            return " | ".join(map(literal, spellings(None)))
        if kind not in ("array", "object"):
            return rules.part(json_part(self._outline.standalone(schema)))
        if "enum" in schema:
            return " | ".join(self._branch(_only(value)) for value in schema["enum"])
        return f'"[" {self._items(schema)} "]"' if kind == "array" else f'"{{" {self._members(schema)} "}}"'

    def _items(self, schema: Schema) -> str:
        fixed = schema.get("prefixItems", schema.get("items"))
        if isinstance(fixed, list):
            return ' "," '.join(map(self.rule, fixed))
        least, most = item_counts(schema)
        if most == 0 or schema.get("items") is False:
            return ""
        item = self.rule(schema.get("items", True))
        return f'({item} ("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}){"" if least else "?"}'

    def _members(self, schema: Schema) -> str:
        if (other := others(schema)) is not False:
            member = self._rules.rule(r'/[^:,{}\[\]<"\s]+:/ ' + self.rule(other))
            return f'({member} ("," {member})*)?'
        # From the last member back: what may follow as the object's first member, and as a later one.
        first = later = '""'
        for name, value, needed in sorted(members(schema), key=lambda member: member[0].lower(), reverse=True):
            member = f"{literal(f'{name}:')} {self.rule(value)}"
            first = self._rules.rule(f"{member} {later}" + ("" if needed else f" | {first}"))
            later = self._rules.rule(f'("," {member}){"" if needed else "?"} {later}')
        return first


def _only(value: Any) -> Schema:
    """The schema of one array or object."""
    if isinstance(value, list):
        return {"type": "array", "prefixItems": [{"const": item} for item in value]}
    named = {key: {"const": item} for key, item in value.items()}
    return {"type": "object", "properties": named, "required": list(value), "additionalProperties": False}


REASONING = ReasoningFormat(
    "gemma4",
    ("gemma4",),
    ("<|channel>",),
    "<|channel>thought\n",
    "<channel|>",
    "<|channel>",
    "<channel|>",
    channel=True,
)
