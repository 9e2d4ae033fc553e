"""Takes a tool's schema apart, for the formats that do not write arguments as JSON."""

import json
from contextlib import suppress
from itertools import product
from typing import Any
from urllib.parse import unquote

from cleave.formats.rules import NoGrammar, Schema

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
# Schemas that are made from a function's signature often keep its language's names.
_TYPE_NAMES = {"dict": "object", "list": "array", "tuple": "array", "str": "string", "int": "integer"}
_TYPE_NAMES |= {"float": "number", "double": "number", "bool": "boolean", "none": "null"}
_IMPLIED_TYPES = {"properties": "object", "items": "array", "pattern": "string"}
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_NOTES = {"title", "description", "default", "examples", "$defs", "definitions", "$comment", "additionalProperties"}
_DEEPEST = 32


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def type_named(name: str) -> str:
    return _TYPE_NAMES.get(name.lower(), name.lower())


class Outline:
    def __init__(self, root: Schema) -> None:
        self.root = root
        self._steps = 1024 + len(json.dumps(root))  # unions within unions multiply

    def branches(self, schema: Any, depth: int = 0) -> list[Schema]:
        """The schema as alternatives with no reference or union at the top, and at most one type each."""
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        if depth > _DEEPEST:
            raise NoGrammar("its references or unions run in a circle, or too deep")
        own = {key: value for key, value in schema.items() if key not in _COMBINING}
        found = _by_type(own)
        conditions = [[part] for part in _listed(schema.get("allOf"))]
        conditions += [_listed(schema[key]) for key in ("anyOf", "oneOf") if key in schema]
        if isinstance(schema.get("$ref"), str):
            conditions.append([self._target(schema["$ref"])])
        self._spend(len(found))
        for options in conditions:
            others = [branch for option in options for branch in self.branches(option, depth + 1)]
            self._spend(len(found) * len(others))
            found = [both for pair in product(found, others) if (both := _both(*pair)) is not None]
        return found

    def parameter_types(self) -> dict[str, list[str]]:
        """Of each parameter that has any, and under "" of those that are not declared."""
        types: dict[str, set[str]] = {}
        with suppress(NoGrammar):
            for branch in self.branches(self.root):
                for name, schema in [*properties(branch).items(), ("", branch.get("additionalProperties", False))]:
                    with suppress(NoGrammar):
                        types.setdefault(name, set()).update(each.get("type", "") for each in self.branches(schema))
        return {name: [] if "" in kinds else sorted(kinds) for name, kinds in types.items()}

    def standalone(self, schema: Schema) -> Schema:
        """A part of the schema, with all that it refers to."""
        numbers: dict[str, int] = {}
        targets: list[Any] = []

        def moved(value: Any) -> Any:
            if isinstance(value, list):
                return [moved(item) for item in value]
            if not isinstance(value, dict):
                return value
            copy = {key: moved(item) for key, item in value.items()}
            if isinstance(reference := value.get("$ref"), str):
                if reference not in numbers:
                    numbers[reference] = len(targets)
                    targets.append(self._target(reference))
                copy["$ref"] = f"#/$defs/d{numbers[reference]}"
            return copy

        alone: Schema = moved(schema)
        alone["$defs"] = {f"d{number}": moved(target) for number, target in enumerate(targets)}  # which grows meanwhile
        return alone

    def _target(self, reference: str) -> Any:
        value: Any = self.root
        try:
            start, *steps = unquote(reference).split("/")
            for step in (step.replace("~1", "/").replace("~0", "~") for step in steps):
                value = value[int(step) if isinstance(value, list) else step]
            if start == "#":
                return value
        except (LookupError, TypeError, ValueError):
            pass
        raise NoGrammar(f"the reference {reference!r:.80} leads nowhere")

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise NoGrammar("its unions have too many combinations")


def properties(schema: Schema) -> Schema:
    named = schema.get("properties")
    return named if isinstance(named, dict) else {}


def required(schema: Schema) -> list[str]:
    return [name for name in _listed(schema.get("required")) if isinstance(name, str)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _by_type(schema: Schema) -> list[Schema]:
    given = schema.get("type")
    types = dict.fromkeys(type_named(kind) for kind in _listed(given) or [given] if isinstance(kind, str))
    if "const" in schema or isinstance(schema.get("enum"), list):
        values: dict[str, list[Any]] = {}
        for value in [schema["const"]] if "const" in schema else schema["enum"]:
            kind = type_of(value)
            if not types or kind in types or (kind == "integer" and "number" in types):
                values.setdefault(kind, []).append(value)
        return [{"type": kind, "enum": listed} for kind, listed in values.items()]
    rest = {key: value for key, value in schema.items() if key not in ("type", "enum")}
    kinds = list(types) or [kind for key, kind in _IMPLIED_TYPES.items() if key in schema]
    if kinds and schema.get("nullable") is True:
        kinds.append("null")
    return [{**rest, "type": kind} for kind in kinds] or [rest]


def _both(first: Schema, second: Schema) -> Schema | None:
    """None where nothing satisfies both."""
    both = {**first, **second}
    for key in sorted(first.keys() & second.keys() - _NOTES, key=lambda key: key != "type"):
        one, other = first[key], second[key]
        if one == other:
            continue
        if key == "type":
            if {one, other} != {"integer", "number"}:
                return None
            both[key] = "integer"
        elif key == "enum":
            both[key] = [value for value in one if value in other]
        elif key == "required":
            both[key] = required(first) + required(second)
        elif key == "properties":
            one, other = properties(first), properties(second)
            both[key] = one | other | {name: {"allOf": [one[name], other[name]]} for name in one if name in other}
        else:
            raise NoGrammar(f"it gives one value two different {key} keywords")
    return None if both.get("enum") == [] else both
