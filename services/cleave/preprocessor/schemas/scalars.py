"""Schemas for strings and numbers. Each is tried on llguidance by itself, so that a fault has a place."""

import json
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from cleave.preprocessor.schemas.document import Node, Schema, SchemaDocument
from cleave.preprocessor.schemas.patterns import portable
from cleave.preprocessor.trial import GrammarFault, try_out

# Any other `format` only describes its value, as JSON Schema has it.
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
FORMAT_PATTERNS = {f"uuid{version}": _UUID % version for version in range(1, 9)}
# No reply is this long, and llguidance counts in 32 bits.
ENDLESS = 1 << 24
# Its bounds are floats, whose whole parts must fit 64 bits.
_LARGEST = 9 * 10**18
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}  # the way inward


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def span(atoms: Sequence[Node], unit: str) -> tuple[int, int]:
    """The least and the most that `minLength` and `maxLength`, or their like, allow."""
    least = max((atom.keywords.get(f"min{unit}", 0) for atom in atoms), default=0)
    return least, min([ENDLESS, *(atom.keywords.get(f"max{unit}", ENDLESS) for atom in atoms)])


def span_keywords(least: int, most: int, unit: str) -> Schema:
    return ({f"min{unit}": least} if least else {}) | ({f"max{unit}": most} if most < ENDLESS else {})


class Scalars:
    """`string` and `number` give the schema of what satisfies all the atoms, or None if nothing does."""

    def __init__(self, document: SchemaDocument) -> None:
        self._document = document
        self._matchers: dict[str, LLMatcher | None] = {}

    def string(self, atoms: Sequence[Node]) -> Schema | None:
        least, most = span(atoms, "Length")
        if least > most:
            return None
        plain = {"type": "string", **span_keywords(least, most, "Length")}
        rules = [{"pattern": each} for atom in atoms for each in self.patterns(atom, atom.keywords.get("pattern", ""))]
        names = [atom.keywords.get("format") for atom in atoms]
        formats = [{"format": name} for name in names if name in _FORMATS]
        formats += [{"pattern": FORMAT_PATTERNS[name]} for name in names if name in FORMAT_PATTERNS]
        if not (rules or formats):
            return plain
        # zod names a format beside a pattern that may disagree with it, and means the pattern.
        for chosen in (rules + formats, rules or formats):
            if self.compiles(schema := plain | (chosen[0] if len(chosen) == 1 else {"allOf": chosen})):
                return schema
        return self._failed(atoms, schema, plain, "pattern")

    def patterns(self, node: Node, pattern: str, keyword: str = "pattern") -> list[str]:
        """Those that a text must all match."""
        if not pattern:
            return []
        found = portable(pattern)
        usable = [each for each in found if self._is_known({"type": "string", "pattern": each})]
        if usable != found:
            reason = "is no regular expression, is too large, or has look-around, `\\b` or a back-reference"
            self._document.fault(node, keyword, f"({pattern:.80}) {reason}. Write it without them, or leave it out")
        return usable

    def number(self, atoms: Sequence[Node], *, whole: bool) -> Schema | None:
        plain: Schema = {"type": "integer" if whole else "number"}
        schema = dict(plain)
        for keyword, inward in _BOUNDS.items():
            if given := [atom.keywords[keyword] * inward for atom in atoms if keyword in atom.keywords]:
                if (bound := max(given)) > _LARGEST:
                    self._document.fault(atoms[0], keyword, f"asks for numbers beyond ±{_LARGEST:.0e}. Use a string")
                elif bound >= -_LARGEST or self._document.strict:
                    schema[keyword] = _float_at_least(max(bound, -_LARGEST)) * inward
        if steps := [{"multipleOf": atom.keywords["multipleOf"]} for atom in atoms if "multipleOf" in atom.keywords]:
            schema |= steps[0] if len(steps) == 1 else {"allOf": steps}
        if schema == plain or self.compiles(schema):
            return schema
        return self._failed(atoms, schema, plain, "multipleOf" if steps else next(iter(schema.keys() - plain.keys())))

    def admit(self, atoms: Sequence[Node], value: Any) -> bool:
        if isinstance(value, str):
            schema = self.string(atoms)
            return schema is not None and (len(schema) == 1 or self.takes(schema, value))
        return all(_within(keyword, limit, value) for atom in atoms for keyword, limit in atom.keywords.items())

    def takes(self, schema: Schema, text: str) -> bool:
        if (start := self._matcher(schema)) is None:
            return False
        self._document.spend()
        matcher, tokens = start.deep_copy(), list(json.dumps(text, ensure_ascii=False).encode())
        return matcher.try_consume_tokens(tokens) == len(tokens)

    def compiles(self, schema: Schema) -> bool:
        return self._matcher(schema) is not None

    def is_empty(self, schema: Schema) -> bool:
        """Whether it is certain that nothing satisfies it."""
        return not self.compiles(schema) and self._is_known(schema)

    def _is_known(self, schema: Schema) -> bool:
        """Whether it compiles, or fails only because nothing satisfies it."""
        return self.compiles(schema) or self.compiles({"anyOf": [schema, {"type": "null"}]})

    def _failed(self, atoms: Sequence[Node], schema: Schema, plain: Schema, keyword: str) -> Schema | None:
        if self._is_known(schema):
            return None
        self._document.fault(atoms[0], keyword, "is too fine or too large for a grammar. Loosen it, or leave it out")
        return plain

    def _matcher(self, schema: Schema) -> LLMatcher | None:
        grammar = json.dumps({"grammars": [{"json_schema": schema}]})
        if grammar not in self._matchers:
            self._document.spend()
            self._matchers[grammar] = None
            try:
                try_out(grammar, 0, {})
            except GrammarFault:
                return None
            matcher = LLMatcher(_bytes(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
            if not matcher.is_error():
                matcher.compute_bitmask()
            self._matchers[grammar] = None if matcher.is_error() else matcher
        return self._matchers[grammar]


def _float_at_least(bound: float) -> float:
    return bound if float(bound) >= bound else math.nextafter(bound, math.inf)


def _within(keyword: str, limit: Any, value: float) -> bool:
    if keyword == "multipleOf":
        return Fraction(str(value)) % Fraction(str(limit)) == 0
    if keyword not in _BOUNDS:
        return True
    return not keyword.startswith("exclusive") if value == limit else bool((value > limit) == (_BOUNDS[keyword] > 0))
