"""One case of a schema: what some nodes ask of a value together, leaving their unions and conditions aside."""

from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import Any

from cleave.preprocessor.schemas.document import KINDS, NEVER, Node
from cleave.preprocessor.schemas.scalars import Scalars

Nodes = tuple[Node, ...]  # a value must satisfy them all

_NUMBER = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
KEYWORDS = {
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
    | {"unevaluatedProperties", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "string": {"pattern", "format", "minLength", "maxLength"},
    "integer": _NUMBER,
    "number": _NUMBER,
    "boolean": set(),
    "null": set(),
}
_OWN = {"type", "enum"}.union(*KEYWORDS.values())
_KIND_OF = {dict: "object", list: "array", str: "string", int: "integer", bool: "boolean", type(None): "null"}


def kind_of(value: Any) -> str:
    return _KIND_OF.get(type(value)) or ("integer" if value.is_integer() else "number")


def identity(value: Any) -> Hashable:
    """Equal for values that JSON takes to be equal: 1 is 1.0, and is not true."""
    if isinstance(value, dict):
        return frozenset((name, identity(item)) for name, item in value.items())
    return (list, *map(identity, value)) if isinstance(value, list) else (isinstance(value, bool), value)


class ValueShape:
    def __init__(self, atoms: Nodes, scalars: Scalars) -> None:
        self.atoms = atoms
        self._scalars = scalars
        self.kinds = frozenset(KINDS).intersection(*self.each("type"))
        # The only values that it may have, by their identities.
        self.values: dict[Hashable, Any] | None = None
        for listed in self.each("enum"):
            values = {identity(value): value for value in listed if kind_of(value) in self.kinds}
            self.values = {key: value for key, value in values.items() if self.values is None or key in self.values}
        if self.values is not None:
            self.kinds = frozenset(map(kind_of, self.values.values()))

    def each(self, keyword: str) -> Iterator[Any]:
        return (atom.keywords[keyword] for atom in self.atoms if keyword in atom.keywords)

    def holder(self, keyword: str) -> Node:
        return next(atom for atom in self.atoms if keyword in atom.keywords)

    def keywords(self, kind: str) -> set[str]:
        """Those that bear on values of this kind."""
        return {keyword for atom in self.atoms for keyword in atom.keywords if keyword in KEYWORDS[kind]}

    def lists(self, value: Any) -> bool:
        """Whether its `type` and `enum` allow the value."""
        return kind_of(value) in self.kinds and (self.values is None or identity(value) in self.values)

    @cached_property
    def finite(self) -> list[Any] | None:
        """The values that it may have, if they are few."""
        if self.values is not None:
            return list(self.values.values())
        return list(filter(self.lists, (True, False, None))) if self.kinds <= {"boolean", "null"} else None

    @cached_property
    def key(self) -> Nodes:
        return tuple(atom for atom in self.atoms if not _OWN.isdisjoint(atom.keywords))

    @cached_property
    def required(self) -> dict[str, None]:
        return {name: None for names in self.each("required") for name in names}

    @cached_property
    def named(self) -> dict[str, None]:
        return {name: None for names in self.each("properties") for name in names} | self.required

    def member(self, name: str) -> Nodes:
        """What the value of this property must satisfy, but for `unevaluatedProperties`."""
        found = []
        for atom in self.atoms:
            other = atom.keywords.get("additionalProperties")
            found += self.claims(atom, name) or ([other] if other else [])
        return tuple(found)

    def claims(self, atom: Node, name: str) -> list[Node]:
        """The atom's schemas for a property, by its name and by patterns."""
        found = [atom.keywords["properties"][name]] if name in atom.keywords.get("properties", ()) else []
        for pattern, node in atom.keywords.get("patternProperties", {}).items():
            rules = self._scalars.patterns(atom, pattern, "patternProperties")
            if (rules or not pattern) and all(self._scalars.takes({"pattern": rule}, name) for rule in rules):
                found.append(node)
        return found

    def item(self, index: int) -> Nodes:
        found = []
        for atom in self.atoms:
            if index < len(first := atom.keywords.get("prefixItems", ())):
                found.append(first[index])
            elif rest := atom.keywords.get("items") or atom.keywords.get("unevaluatedItems"):
                found.append(rest)
        return tuple(found)


def requiring(name: str, value: Node | None = None) -> Node:
    return Node({"required": [name]} | ({"properties": {name: value}} if value else {}))


def forbidding(name: str) -> Node:
    return Node({"properties": {name: NEVER}})
