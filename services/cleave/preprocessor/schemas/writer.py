"""Writes a schema's shapes with types, `enum`, `anyOf`, plain references, and keywords that are known to compile."""

from collections import deque
from typing import Any

from cleave.errors import InvalidRequest
from cleave.preprocessor.schemas.cases import Cases
from cleave.preprocessor.schemas.containers import Containers
from cleave.preprocessor.schemas.document import KINDS, NEVER, Node, Schema, SchemaDocument, SchemaFault
from cleave.preprocessor.schemas.scalars import Scalars
from cleave.preprocessor.schemas.shape import Nodes, ValueShape

_DEFS = "#/$defs/"
_EXACT = 2**53  # llguidance holds a constant as a float


def enforceable(schema: Schema, *, strict: bool, param: str = "response_format") -> Schema:
    """A schema that llguidance compiles, with its `$defs` at the top and no annotations.

    If `strict`, whatever it admits is valid under the original, or else InvalidRequest names `param`, the keyword and
    its place. Otherwise what cannot be enforced is passed over, and nothing is raised.
    """
    try:
        return _Writer(SchemaDocument(schema, strict=strict)).write()
    except SchemaFault as fault:
        if strict:
            raise InvalidRequest(f"`{param}` cannot be enforced: {fault}.", param=param) from None
        return {"type": schema["type"]} if schema.get("type") in KINDS else {}


class _Writer:
    def __init__(self, document: SchemaDocument) -> None:
        self._document = document
        self._scalars = Scalars(document)
        self._cases = Cases(document, self._scalars)
        self._containers = Containers(document, self._scalars, self._cases, self._value)
        self._written: dict[Nodes, Schema | None] = {}
        self._definitions: dict[str, Schema | None] = {}
        self._names: dict[Nodes, str] = {}  # of the shapes that references lead to
        self._waiting: deque[ValueShape] = deque()
        self._empty: set[Nodes] = set()  # those of them that no value has
        self._last_empty: list[str] = []

    def write(self) -> Schema:
        while True:
            root = self._anew((self._document.root(),), top=True)
            while self._waiting:  # not by recursion, since references may chain without end
                shape = self._waiting.popleft()
                self._definitions[self._names[shape.key]] = _either(self._alternatives(shape))
            if not (empty := self._find_empty()):
                break
            self._empty |= empty
            self._written, self._definitions, self._names = {}, {}, {}
        if root is None:
            raise SchemaFault(
                f"no value satisfies {self._last_empty[-1] if self._last_empty else '#'} (Unsatisfiable schema). Look "
                "for bounds that cross, a required property that is forbidden, or an object that must hold itself"
            )
        return root | ({"$defs": self._definitions} if self._definitions else {})

    def _value(self, nodes: Nodes) -> Schema | None:
        """None if no value satisfies the nodes."""
        self._document.spend()
        if nodes not in self._written:
            self._written[nodes] = self._anew(nodes)
        elif (schema := self._written[nodes]) and any(isinstance(value, dict | list) for value in schema.values()):
            # The cases of a union share their parent's properties, which are written only once.
            self._definitions[name := f"shared{len(self._definitions)}"] = dict(schema)
            schema.clear()
            schema["$ref"] = _DEFS + name
        return self._written[nodes]

    def _anew(self, nodes: Nodes, *, top: bool = False) -> Schema | None:
        found, blamed = [], len(self._last_empty)
        for shape in self._cases.of(nodes):
            nests = shape.values is None and any(map(shape.keywords, shape.kinds & {"object", "array"}))
            if shape.key in self._empty:
                continue
            if top or not (any(shape.each("$ref")) and (nests or len(shape.values or ()) > 16)):
                found += self._alternatives(shape)
                continue
            if shape.key not in self._names:
                self._names[shape.key] = f"d{len(self._names)}"
                self._waiting.append(shape)
            found.append({"$ref": _DEFS + self._names[shape.key]})
        if found:
            del self._last_empty[blamed:]
        elif len(nodes) == 1 and nodes[0] is not NEVER and "not" not in nodes[0].keywords:
            if not self._document.strict:  # it contradicts itself, by a slip
                return _either(self._alternatives(ValueShape(_type_alone(nodes[0]), self._scalars)))
            if len(self._last_empty) == blamed:
                self._last_empty.append(nodes[0].path)
        return _either(found)

    def _alternatives(self, shape: ValueShape) -> list[Schema]:
        kinds = [kind for kind in KINDS if kind in shape.kinds and (kind != "integer" or "number" not in shape.kinds)]
        if shape.values is not None:
            values = [value for value in shape.values.values() if self._cases.fits(shape, value)]
            if all(map(_is_exact, values)):
                return [({"type": kinds[0]} if len(kinds) == 1 else {}) | {"enum": values}] if values else []
            self._document.fault(shape.holder("enum"), "enum", f"has a number beyond ±{_EXACT}. Use a string")
        if len(shape.kinds) == len(KINDS) and not any(map(shape.keywords, kinds)):
            return [{}]
        found: list[Schema | None] = []
        for kind in kinds:
            if kind == "object":
                found += self._containers.objects(shape)
            elif kind == "array":
                found.append(self._containers.array(shape))
            elif kind == "string":
                found.append(self._scalars.string(shape.atoms))
            elif kind in ("integer", "number"):
                found.append(self._scalars.number(shape.atoms, whole=kind == "integer"))
            else:
                found.append({"type": kind})
        return list(filter(None, found))

    def _find_empty(self) -> set[Nodes]:
        """The referenced shapes that have no value of finite size."""
        unproven = dict(reversed(self._definitions.items()))

        def has_value(schema: Any) -> bool:
            self._document.spend()
            if not isinstance(schema, dict):
                return False
            if "$ref" in schema:
                return schema["$ref"].removeprefix(_DEFS) not in unproven
            if "anyOf" in schema:
                return any(map(has_value, schema["anyOf"]))
            items = [*schema.get("prefixItems", ()), schema.get("items", {})][: schema.get("minItems", 0)]
            return all(map(has_value, items + [schema["properties"][name] for name in schema.get("required", ())]))

        count = None
        while count != len(unproven):
            count = len(unproven)
            for name, schema in list(unproven.items()):
                if has_value(schema):
                    del unproven[name]
        return {key for key, name in self._names.items() if name in unproven}


def _either(alternatives: list[Schema]) -> Schema | None:
    return {"anyOf": alternatives} if len(alternatives) > 1 else alternatives[0] if alternatives else None


def _type_alone(node: Node) -> Nodes:
    return (Node({"type": node.keywords["type"]}),) if node.keywords.get("type") else ()


def _is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int | float) or abs(value) <= _EXACT
