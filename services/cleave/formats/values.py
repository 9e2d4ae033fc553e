"""Values that are written as bare text: reading one as its schema's type, and the grammar of a string."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

import orjson

from cleave.formats.json_calls import dumps
from cleave.formats.outline import properties, required, type_of
from cleave.formats.reader import WHITESPACE
from cleave.formats.rules import ANY_TEXT, NoGrammar, Schema, literal, without

# Jinja prints these as Python does, so models have learnt to.
_PYTHONS = {"True": "true", "False": "false", "None": "null"}
_LONGEST_PYTHON = 1 << 16

_DATE = r"[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?(\.[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?)*"
_BYTE = r"(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_CLOCK = r"T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "duration": f"P([0-9]+W|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_CLOCK})?|{_CLOCK})",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": r"[0-9a-fA-F]{1,4}(:[0-9a-fA-F]{1,4}){7}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*",
}
_BEYOND_RULES = {
    "object": ("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired"),
    "array": ("uniqueItems", "contains"),
}
_PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]|.", re.DOTALL)  # of a pattern


def escaped(text: str) -> str:
    """For the inside of a JSON string."""
    return dumps(text)[1:-1]


def typed(text: str, types: Sequence[str]) -> str:
    """The JSON of a value. It is a string if it reads as none of the other types, or with no types as no JSON."""
    word = text.strip(WHITESPACE)
    word = _PYTHONS.get(word, word)
    try:
        value = orjson.loads(word)
    except orjson.JSONDecodeError:
        if not ({"array", "object"} & set(types) and (word := _from_python(word))):
            return dumps(text)
        value = json.loads(word)
    kind = type_of(value)
    if "string" in types or (not types and kind == "string"):
        fits = kind in types or (kind == "integer" and "number" in types)
        return word if fits and kind != "string" else dumps(text)
    return word


def spellings(value: Any) -> list[str]:
    """Of a value that is no string."""
    text = dumps(value)
    return [text, *(python for python, word in _PYTHONS.items() if word == text)]


def string_terminal(schema: Schema, *closers: str, exact: bool) -> str:
    """A string of the schema, which holds none of `closers`."""
    if "enum" in schema:
        return f"({' | '.join(map(literal, schema['enum']))})"
    conditions = [without(*closers)]
    if "minLength" in schema or "maxLength" in schema:
        conditions.append(f"/(?s:.{{{_count(schema, 'minLength', 0)},{_count(schema, 'maxLength', '')}}})/")
    if isinstance(schema.get("pattern"), str):
        conditions.append(_searching(schema["pattern"]))
    if isinstance(named := schema.get("format"), str):
        if named in _FORMATS:
            conditions.append(_regex(_FORMATS[named]))
        elif exact:
            raise NoGrammar(f"the format {named!r:.40} is unknown")
    return f"({' & '.join(conditions)})"


def members(schema: Schema) -> list[tuple[str, Any, bool]]:
    """An object's named members: each name, its schema, and whether it is required."""
    needed = dict.fromkeys(required(schema), schema.get("additionalProperties", True))
    named = properties(schema)
    listed = named | {name: value for name, value in needed.items() if name not in named}
    return [(name, value, name in needed) for name, value in listed.items() if value is not False]


def others(schema: Schema) -> Any:
    """The schema of the members that an object without named ones may have; False for none."""
    return False if members(schema) else schema.get("additionalProperties", True)


def item_counts(schema: Schema) -> tuple[int, int | None]:
    return int(_count(schema, "minItems", 0)), int(_count(schema, "maxItems", 0)) if "maxItems" in schema else None


def check_keywords(schema: Schema) -> None:
    """For a strict tool's value that is not written as JSON."""
    for keyword in ("not", "if", *_BEYOND_RULES.get(schema.get("type", ""), ())):
        if schema.get(keyword):
            raise NoGrammar(f"{keyword} has no grammar in this model's form of tool call")


def _count(schema: Schema, keyword: str, default: int | str) -> int | str:
    if keyword not in schema:
        return default
    if not isinstance(count := schema[keyword], int | float) or count < 0:
        raise NoGrammar(f"{keyword} must be a count")
    return int(count)


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    options: list[list[str]] = [[]]
    depth = 0
    for piece in _PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            options.append([])
        else:
            options[-1].append({r"\d": "[0-9]", r"\w": "[0-9a-zA-Z_]"}.get(piece, piece))
    terms = []
    for pieces in options:
        starts, ends = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        body = _regex(f"(?:{''.join(pieces[starts : len(pieces) - ends])})")
        terms.append(f"{'' if starts else ANY_TEXT} {body} {'' if ends else ANY_TEXT}")
    return f"({' | '.join(terms)})"


def _regex(pattern: str) -> str:
    """In Lark, where a bare slash or a line's end would end it."""
    spelled = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n", "\\\r": r"\r", "\\": r"\\"}
    return "/" + re.sub(r"(?s)\\.?|[/\n\r]", lambda found: spelled.get(found[0], found[0]), pattern) + "/"


def _from_python(text: str) -> str:
    """The JSON of a list or a dictionary in Python's spelling, or ""."""
    if not text.startswith(("[", "{")) or len(text) > _LONGEST_PYTHON:
        return ""
    try:
        with warnings.catch_warnings(action="ignore"):
            return orjson.dumps(ast.literal_eval(text)).decode()
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ""
