"""Multiplies a schema's unions and conditions out into shapes, any of which a value may have.

`oneOf`, `not` and `else` all ask that a value does not have some other shape. A grammar cannot say that, so the shape
is narrowed until the two are apart: a tag becomes required, or the other's required property is forbidden.
"""

from collections import Counter
from typing import Any

from cleave.preprocessor.schemas.document import ANY, NEVER, Node, SchemaDocument
from cleave.preprocessor.schemas.scalars import Scalars, span
from cleave.preprocessor.schemas.shape import Nodes, ValueShape, forbidding, kind_of, requiring

_MOST_NESTED = 40  # unions that lie directly in one another
_LOOK_DOWN = 3  # levels of properties in which two shapes may differ
_OVERLAP = {
    "oneOf": "has branches that one value matches together. Use `anyOf`, or give each a property with its own `const`",
    "not": "excludes more than types, listed values and properties. Say what is allowed instead",
    "if": "tests more than types, listed values and which properties there are. Write the cases as `anyOf`",
}
_CHECKED = {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"}
_CHECKED |= {"items", "prefixItems", "minItems", "maxItems"}


class Cases:
    def __init__(self, document: SchemaDocument, scalars: Scalars) -> None:
        self._document = document
        self._scalars = scalars
        self._free = ValueShape((), scalars)
        self._known: dict[tuple[Nodes, bool], list[ValueShape]] = {}

    def of(self, nodes: Nodes, *, wide: bool = False, depth: int = 0) -> list[ValueShape]:
        """Shapes that lie within the nodes; or, if `wide`, that cover them."""
        if (nodes, wide) not in self._known:
            self._known[nodes, wide] = self._apply(self._free, nodes, wide, depth)
        return self._known[nodes, wide]

    def admit(self, nodes: Nodes, value: Any, *, wide: bool = False) -> bool:
        return any(self.fits(shape, value, wide=wide) for shape in self.of(nodes, wide=wide))

    def fits(self, shape: ValueShape, value: Any, *, wide: bool = False) -> bool:
        self._document.spend()
        if not shape.lists(value):
            return False
        if not (keywords := shape.keywords(kind := kind_of(value))):
            return True
        if kind not in ("object", "array"):
            return self._scalars.admit(shape.atoms, value)
        for keyword in sorted(keywords - _CHECKED):
            self._document.fault(shape.holder(keyword), keyword, "cannot stand beside `enum` or `const`")
        least, most = span(shape.atoms, "Items" if kind == "array" else "Properties")
        if not least <= len(value) <= most:
            return False
        if kind == "array":
            return all(self.admit(shape.item(index), item, wide=wide) for index, item in enumerate(value))
        members = (self.admit(shape.member(name), item, wide=wide) for name, item in value.items())
        return shape.required.keys() <= value.keys() and all(members)

    def _apply(self, shape: ValueShape, nodes: Nodes, wide: bool, depth: int) -> list[ValueShape]:
        atoms = self._document.flatten(nodes)
        shapes = self._with(shape, *atoms)
        if depth > _MOST_NESTED:
            self._document.fault(nodes[0], "anyOf", f"has itself as a branch, or lies in over {_MOST_NESTED} unions")
            return []

        def split(*branches: Nodes) -> list[ValueShape]:
            return [new for old in shapes for branch in branches for new in self._apply(old, branch, wide, depth + 1)]

        for atom in atoms:
            given = atom.keywords
            for keyword in ("anyOf", "oneOf") if wide else ("anyOf",):
                if keyword in given:
                    shapes = split(*((branch,) for branch in given[keyword]))
            if wide:
                continue
            if "oneOf" in given:
                shapes = self._one_of(atom, [split((branch,)) for branch in given["oneOf"]], depth)
            for name, needs in given.get("dependencies", ()):
                shapes = split((forbidding(name),), (Node({"type": {"object"}}), requiring(name), needs))
            if "if" in given and ("then" in given or "else" in given):
                met, unmet = split((given["if"], given.get("then", ANY))), split((given.get("else", ANY),))
                shapes = met + self._excluding(unmet, given["if"], atom, "if", depth)
            if "not" in given:
                shapes = self._excluding(shapes, given["not"], atom, "not", depth)
        return shapes

    def _with(self, shape: ValueShape, *atoms: Node) -> list[ValueShape]:
        """The narrower shape, unless it is plain that nothing has it."""
        joined = self._shape(tuple(dict.fromkeys(shape.atoms + atoms)))
        if shape.atoms and "object" in joined.kinds:
            touched = {
                name for atom in atoms for key in ("properties", "required") for name in atom.keywords.get(key, ())
            }
            if any(not self._member(joined, name).kinds for name in touched & joined.required.keys()):
                joined = self._shape((*joined.atoms, Node({"type": joined.kinds - {"object"}})))
        return [joined] if joined.kinds else []

    def _shape(self, atoms: Nodes) -> ValueShape:
        self._document.spend(sum(1 + len(atom.keywords.get("enum", ())) // 8 for atom in atoms))
        return ValueShape(atoms, self._scalars)

    def _member(self, shape: ValueShape, name: str) -> ValueShape:
        return self._shape(self._document.flatten(shape.member(name)))

    def _one_of(self, atom: Node, branches: list[list[ValueShape]], depth: int) -> list[ValueShape]:
        nodes = atom.keywords["oneOf"]
        covers = [self.of((node,), wide=True, depth=depth + 1) for node in nodes]
        every = [shape for shapes in branches for shape in shapes]
        # Long unions are lists of constants or have a tag, and then no two branches need be compared.
        if _are_distinct(covers):
            return every
        if every and all(shape.kinds == {"object"} for shape in every):
            for name in every[0].named:
                if _are_distinct([[self._member(shape, name) for shape in cover] for cover in covers]):
                    return [new for old in every for new in self._with(old, requiring(name))]
        found = []
        for index, shapes in enumerate(branches):
            rest = shapes
            for other in nodes[:index] + nodes[index + 1 :]:
                rest = self._excluding(rest, other, atom, "oneOf", depth)
            if shapes and not rest:
                self._document.fault(atom, "oneOf", _OVERLAP["oneOf"])
            found += rest or shapes
        return found

    def _excluding(
        self, shapes: list[ValueShape], node: Node, atom: Node, keyword: str, depth: int
    ) -> list[ValueShape]:
        self._document.spend()
        for other in self.of((node,), wide=True, depth=depth + 1):
            narrowed = []
            for shape in shapes:
                if (ways := self._ways_apart(shape, other)) is None:
                    self._document.fault(atom, keyword, _OVERLAP[keyword])
                    ways = [()]
                narrowed += [new for way in ways for new in (self._with(shape, *way) if way else [shape])]
            shapes = narrowed
        return shapes

    def _ways_apart(self, shape: ValueShape, other: ValueShape) -> list[Nodes] | None:
        """Each narrows the shape to values that the other has not. None if some kind of value has no such way."""
        if self._are_apart(shape, other, _LOOK_DOWN):
            return [()]
        if (values := shape.finite) is not None:
            return [(Node({"enum": [value for value in values if not self.fits(other, value, wide=True)]}),)]
        shared = {kind for kind in shape.kinds & other.kinds if not self._differ(shape, other, kind, _LOOK_DOWN)}
        if "integer" in shared and "number" in shape.kinds - shared:
            return None
        ways: list[Nodes] = [(Node({"type": shape.kinds - shared}),)]
        for kind in sorted(shared):
            only = Node({"type": {kind}})
            if kind in ("boolean", "null"):
                values = [value for value in (True, False, None) if not other.lists(value)]
                ways.append((only, Node({"enum": values})))
            elif other.values is None and not other.keywords(kind):
                continue  # the other has them all
            elif kind == "object" and other.values is None and (options := self._objects_apart(shape, other)):
                ways += [(only, option) for option in options]
            elif kind == "array" and other.values is None and self._never_both(shape.item(0), other.item(0), 1):
                ways.append((only, Node({"minItems": 1})))
            else:
                return None
        return ways

    def _objects_apart(self, shape: ValueShape, other: ValueShape) -> list[Node]:
        differing = [name for name in shape.named if self._never_both(shape.member(name), other.member(name), 1)]
        differing = [name for name in differing if NEVER not in shape.member(name)]
        if tags := [name for name in differing if name in other.named and self._member(shape, name).values]:
            return [requiring(tags[0])]
        spare = [name for name in other.required if name not in shape.required]
        if foreign := [name for name in spare if name not in shape.named]:
            return [forbidding(foreign[0])]
        options = [*map(forbidding, spare), *map(requiring, differing)]
        for name in (name for name in other.named if name in shape.named and name not in differing):
            if (values := self._member(shape, name).finite) is not None and other.member(name):
                rest = [value for value in values if not self.admit(other.member(name), value, wide=True)]
                options.append(requiring(name, Node({"enum": rest})))
        return options

    def _never_both(self, one: Nodes, other: Nodes, levels: int) -> bool:
        ours, theirs = self.of(one, wide=True), self.of(other, wide=True)
        return all(self._are_apart(shape, rival, levels) for shape in ours for rival in theirs)

    def _are_apart(self, shape: ValueShape, other: ValueShape, levels: int) -> bool:
        self._document.spend()
        for one, rival in ((shape, other), (other, shape)):
            if one.values is not None:
                return not any(self.fits(rival, value, wide=True) for value in one.values.values())
        return all(self._differ(shape, other, kind, levels) for kind in shape.kinds & other.kinds)

    def _differ(self, shape: ValueShape, other: ValueShape, kind: str, levels: int) -> bool:
        """Whether it is certain that no value of this kind has both shapes."""
        both = shape.atoms + other.atoms
        if kind == "string":
            return self._scalars.string(both) is None
        if kind in ("integer", "number"):
            return self._scalars.number(both, whole="number" not in shape.kinds & other.kinds) is None
        if kind == "array":
            least, most = span(both, "Items")
            pairs = ((shape.item(index), other.item(index)) for index in range(min(least, 8)))
            return least > most or (levels > 0 and any(self._never_both(*pair, levels - 1) for pair in pairs))
        names = shape.required | other.required if kind == "object" and levels else ()
        return any(self._never_both(shape.member(name), other.member(name), levels - 1) for name in names)


def _are_distinct(groups: list[list[ValueShape]]) -> bool:
    """Whether every shape lists its values, and no value is in two groups."""
    if any(shape.values is None for group in groups for shape in group):
        return False
    counts = Counter(key for group in groups for key in {key for shape in group for key in shape.values or ()})
    return all(count == 1 for count in counts.values())
