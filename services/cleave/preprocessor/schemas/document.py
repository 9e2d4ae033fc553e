"""Reads a schema of any draft into nodes that hold only what constrains a value, and follows its references."""

import json
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from cleave.formats.outline import type_named
from cleave.preprocessor.trial import CPU_SECONDS

Schema = dict[str, Any]

# "number" stands for the numbers that are not whole, so that kinds can be intersected as sets.
KINDS = ("object", "array", "string", "integer", "number", "boolean", "null")
_TYPES = {kind: {kind} for kind in KINDS} | {"number": {"integer", "number"}, "any": set(KINDS)}
_ONE = {"additionalProperties", "unevaluatedProperties", "propertyNames", "items", "unevaluatedItems", "contains"}
_ONE |= {"not", "if", "then", "else"}
_SEVERAL = {"allOf", "anyOf", "oneOf", "prefixItems"}
_BY_NAME = {"properties", "patternProperties", "dependencies", "dependentSchemas", "dependentRequired"}
_COUNTS = {side + what for side in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_TEXTS = {"$ref", "$dynamicRef", "$recursiveRef", "pattern", "format"}
_KEYWORDS = _ONE | _SEVERAL | _BY_NAME | _COUNTS | _NUMBERS | _TEXTS | {"type", "enum", "required", "uniqueItems"}


class SchemaFault(Exception):
    """The message names the place and the keyword, and says what would work."""


@dataclass(frozen=True, eq=False)
class Node:
    """One schema, whose subschemas are nodes too."""

    keywords: dict[str, Any]
    path: str = "#"
    resource: Any = None  # what `#` means in its references


ANY, NEVER = Node({}), Node({"type": frozenset()})


class SchemaDocument:
    def __init__(self, root: Schema, *, strict: bool) -> None:
        self.strict = strict
        self._raw = root
        self._nodes: dict[int, Node] = {}
        self._targets: dict[Node, Node] = {}
        # Unions multiply out and patterns compile slowly, so the work is held in proportion to the schema.
        size = len(json.dumps(root))
        self._steps = 10_000 + 4 * size
        self._deadline = time.thread_time() + min(0.5 + 5e-5 * size, CPU_SECONDS)

    def root(self) -> Node:
        return self._read(self._raw, "#", self._raw)

    def spend(self, steps: int = 1) -> None:
        self._steps -= steps
        if self._steps < 0 or time.thread_time() > self._deadline:
            raise SchemaFault("its unions, conditions and patterns make too many cases. Use fewer of them")

    def fault(self, node: Node, keyword: str, reason: str) -> None:
        """Returns only if the keyword may be passed over."""
        if self.strict:
            raise SchemaFault(f"`{keyword}` at {node.path} {reason}")

    def flatten(self, nodes: Iterable[Node]) -> tuple[Node, ...]:
        """These nodes, and those that `$ref` and `allOf` add to them."""
        found: dict[Node, None] = {}
        waiting = list(nodes)[::-1]
        while waiting:
            node, chain = waiting.pop(), set()
            while node not in found:
                self.spend()
                found[node] = None
                chain.add(node)
                waiting += node.keywords.get("allOf", [])[::-1]
                if "$ref" in node.keywords and (node := self._target(node)) in chain:
                    self.fault(node, "$ref", "leads only back to itself")
        return tuple(found)

    def _target(self, node: Node) -> Node:
        if node not in self._targets:
            reference = node.keywords["$ref"]
            name, _, fragment = reference.partition("#")
            starts = [self._named.get(name.rpartition("/")[2])] if name else [node.resource, self._raw]
            if fragment and not fragment.startswith("/"):
                starts, fragment = [self._named.get(f"#{fragment}")], ""
            found = next(filter(None, (_follow(start, unquote(fragment)) for start in starts)), None)
            if found is None:
                self.fault(node, "$ref", f"names {reference!r:.100}, which is not in the schema. Put it in `$defs`")
            self._targets[node] = ANY if found is None else self._read(found[0], reference[-200:], found[1])
        return self._targets[node]

    @cached_property
    def _named(self) -> dict[str, Any]:
        """Subschemas by their anchors, and by the last step of their ids."""
        named: dict[str, Any] = {}
        values: list[Any] = [self._raw]
        for value in values:
            if isinstance(value, dict):
                for keyword, sign in (("$id", ""), ("id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
                    if isinstance(name := value.get(keyword), str):
                        named.setdefault(sign + name.rstrip("#").rpartition("/")[2], value)
                values += value.values()
            elif isinstance(value, list):
                values += value
        return named

    def _read(self, raw: Any, path: str, resource: Any) -> Node:
        if not isinstance(raw, dict):
            if not isinstance(raw, bool) and self.strict:
                raise SchemaFault(f"{path} should be a schema: an object, true or false")
            return NEVER if raw is False else ANY
        if id(raw) not in self._nodes:
            node = self._nodes[id(raw)] = Node({}, path, raw if _is_resource(raw) else resource)

            def read(value: Any, *steps: object) -> Node:
                return self._read(value, "/".join([path, *(f"{step!s:.64}" for step in steps)])[-200:], node.resource)

            for keyword, value in _modern(raw).items():
                if (understood := _understand(keyword, value, read)) is None:
                    self.fault(node, keyword, f"cannot be {json.dumps(value):.60} in JSON Schema")
                elif keyword.startswith("dependen"):
                    node.keywords.setdefault("dependencies", []).extend(understood.items())
                else:
                    node.keywords["$ref" if keyword.endswith("Ref") else keyword] = understood
            if "const" in raw:
                node.keywords["allOf"] = [Node({"enum": [raw["const"]]}, path), *node.keywords.get("allOf", ())]
        return self._nodes[id(raw)]


def _modern(raw: Schema) -> Schema:
    """Its constraints, in the newest draft's words. Go writes null for what is absent."""
    given = {keyword: value for keyword, value in raw.items() if keyword in _KEYWORDS and value is not None}
    if isinstance(given.get("items"), list):
        given["prefixItems"] = given.pop("items")
        if raw.get("additionalItems") is not None:
            given["items"] = raw["additionalItems"]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(given.get(exclusive), bool) and given.pop(exclusive) and bound in given:
            given[exclusive] = given.pop(bound)
    return given


def _understand(keyword: str, value: Any, read: Callable[..., Node]) -> Any:
    """None if the keyword cannot have this value."""
    if keyword in _ONE:
        return read(value, keyword)
    if keyword in _SEVERAL:
        return [read(item, keyword, index) for index, item in enumerate(value)] if isinstance(value, list) else None
    if keyword in _BY_NAME and isinstance(value, dict):
        needs = keyword.startswith("dependen")
        return {
            name: Node({"required": item}) if needs and _are_texts(item) else read(item, keyword, name)
            for name, item in value.items()
        }
    if keyword == "type" and _are_texts(names := value if isinstance(value, list) else [value]):
        kinds = [_TYPES.get(type_named(name)) for name in names]
        return frozenset().union(*filter(None, kinds)) if all(kinds) else None
    number = type(value) in (int, float)
    if keyword in _COUNTS:
        return int(value) if number and value >= 0 and value == int(value) else None
    fits = (
        (keyword in _NUMBERS and number and (value > 0 or keyword != "multipleOf"))
        or (keyword in _TEXTS and isinstance(value, str))
        or (keyword == "enum" and isinstance(value, list))
        or (keyword == "required" and _are_texts(value))
        or (keyword == "uniqueItems" and isinstance(value, bool))
    )
    return value if fits else None


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _is_resource(raw: Any) -> bool:
    return isinstance(raw, dict) and isinstance(raw.get("$id"), str) and not raw["$id"].startswith("#")


def _follow(resource: Any, pointer: str) -> tuple[Any, Any] | None:
    """What a JSON pointer names, and the resource that it lies in."""
    value = resource
    for step in pointer.split("/")[1:]:
        if isinstance(value, list):
            value = value[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(value) else None
        else:
            value = value.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(value, dict) else None
        resource = value if _is_resource(value) else resource
    return None if value is None else (value, resource)
